// RUN: fuser-opt %s --cse | FileCheck %s

// CHECK-LABEL: @commuted(
// CHECK-NEXT: %a = tensor.map mul(%x, %y)
// CHECK-NEXT: %c = tensor.map sub(%a, %a)
// CHECK-NEXT: tensor.return (%c)
tensor.func @commuted(%x: !tensor.array<[8], f32>, %y: !tensor.array<[8], f32>) {
  %a = tensor.map mul(%x, %y)
  %b = tensor.map mul(%y, %x)
  %unused = tensor.map exp(%b)
  %c = tensor.map sub(%a, %b)
  tensor.return (%c)
}

// CHECK-LABEL: @distinct(
// CHECK: tensor.return (%forth, %back, %zero, %negative, %zero)
tensor.func @distinct(%p: !tensor.array<[8], f32>, %q: !tensor.array<[8], f32>) {
  %forth = tensor.map sub(%p, %q)
  %back = tensor.map sub(%q, %p)
  %zero = tensor.constant 0.0 : !tensor.array<[8], f32>
  %negative = tensor.constant -0.0 : !tensor.array<[8], f32>
  %again = tensor.constant 0.0 : !tensor.array<[8], f32>
  tensor.return (%forth, %back, %zero, %negative, %again)
}
