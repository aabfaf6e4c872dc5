// RUN: fuser-opt %s --split-input-file --verify-diagnostics --narrow-matmuls | FileCheck %s

// int8 sums in int32.
// CHECK:      %{{.*}} = tensor.matmul %a, %a widens
// CHECK-NEXT: %c = tensor.cast %{{.*}} to f32
tensor.func @f(%a: !tensor.array<[8, 8], i8>) {
  %x = tensor.cast %a to f32
  %c = tensor.matmul %x, %x
  tensor.return (%c)
}

// -----

// fp8 stays if the result is rounded, and its scale moves there.
// CHECK:      %t = tensor.broadcast %s to [8, 8] axes [0]
// CHECK-NEXT: %{{.*}} = tensor.matmul %a, %a
// CHECK:      %{{.*}} = tensor.broadcast %{{.*}} to [8, 8] axes [0]
// CHECK-NEXT: %c = tensor.map mul(%{{.*}}, %{{.*}})
// CHECK-NEXT: %r = tensor.cast %c to bf16
tensor.func @f(%a: !tensor.array<[8, 8], f8E4M3FN>, %s: !tensor.array<[8], f32>) {
  %x = tensor.cast %a to f32
  %t = tensor.broadcast %s to [8, 8] axes [0]
  %y = tensor.map mul(%x, %t)
  %c = tensor.matmul %y, %x
  %r = tensor.cast %c to bf16
  tensor.return (%r)
}

// -----

// Else it is widened.
// CHECK:      %{{.*}} = tensor.cast %a to bf16
// CHECK-NEXT: %{{.*}} = tensor.cast %a to bf16
// CHECK-NEXT: %c = tensor.matmul %{{.*}}, %{{.*}}
tensor.func @f(%a: !tensor.array<[8, 8], f8E4M3FN>) {
  %c = tensor.matmul %a, %a
  tensor.return (%c)
}
