// RUN: fuser-opt %s --segment | FileCheck %s

// CHECK-LABEL: tensor.kernel @norm_0(
// CHECK: tensor.reduce sum
// CHECK: tensor.map mul
// CHECK: tensor.write
// CHECK-LABEL: tensor.func @norm(
// CHECK-NEXT: [[OUT:%.*]] = tensor.empty
// CHECK-NEXT: tensor.call @norm_0(%{{[^,]*}}, [[OUT]])
// CHECK-NEXT: tensor.return ([[OUT]])
tensor.func @norm(%x: !tensor.array<[512, 512], f32>) {
  %s = tensor.reduce sum(%x) over [1]
  %wide = tensor.broadcast %s to [512, 512] axes [0]
  %y = tensor.map mul(%x, %wide)
  tensor.return (%y)
}

// Column j needs the sum of row j. The cheap producer is computed twice, and the sums are freed.
// CHECK-LABEL: tensor.kernel @crossed_0(
// CHECK: tensor.map exp
// CHECK-LABEL: tensor.kernel @crossed_1(
// CHECK: tensor.map exp
// CHECK-LABEL: tensor.func @crossed(
// CHECK-NEXT: [[SUMS:%.*]] = tensor.empty : !tensor.array<[4096], f32>
// CHECK-NEXT: tensor.call @crossed_0(%{{[^,]*}}, [[SUMS]])
// CHECK-NEXT: tensor.empty
// CHECK-NEXT: tensor.call @crossed_1(%{{[^,]*}}, [[SUMS]], %{{[^,]*}})
// CHECK-NEXT: tensor.free [[SUMS]]
tensor.func @crossed(%x: !tensor.array<[4096, 4096], f32>) {
  %e = tensor.map exp(%x)
  %s = tensor.reduce sum(%e) over [1]
  %wide = tensor.broadcast %s to [4096, 4096] axes [1]
  %y = tensor.map mul(%e, %wide)
  tensor.return (%y)
}

// Equal kernels are one function.
// CHECK-LABEL: tensor.func @twice(
// CHECK: tensor.call @twice_0(
// CHECK: tensor.call @twice_0(
tensor.func @twice(%a: !tensor.array<[512, 512], bf16>, %w: !tensor.array<[512, 512], bf16>) {
  %p = tensor.matmul %a, %w
  %h = tensor.cast %p to bf16
  %q = tensor.matmul %h, %w
  %y = tensor.cast %q to bf16
  tensor.return (%y)
}

// CHECK-LABEL: tensor.func @in_place(
// CHECK-NEXT: tensor.call @in_place_0(%{{[^,]*}})
// CHECK-NEXT: tensor.return ()
tensor.func @in_place(%x: !tensor.array<[4096], f32>) {
  %y = tensor.map exp(%x)
  tensor.write %y to %x
  tensor.return ()
}

// Another thread reads the element that this one writes, so the result takes a detour.
// CHECK-LABEL: tensor.func @reverse(
// CHECK-SAME: [[X:%[a-z_0-9]*]]:
// CHECK-NEXT: [[COPY:%.*]] = tensor.empty
// CHECK-NEXT: tensor.call @reverse_0([[X]], [[COPY]])
// CHECK-NEXT: tensor.call @reverse_1([[COPY]], [[X]])
tensor.func @reverse(%x: !tensor.array<[4096], f32>) {
  %y = tensor.slice %x from [4095] step [-1] to [4096]
  tensor.write %y to %x
  tensor.return ()
}

// CHECK-LABEL: tensor.kernel @update_0(
// CHECK-NEXT: tensor.write %new to %cache at(%at)
// CHECK-LABEL: tensor.func @update(
// CHECK-NEXT: tensor.call @update_0(
// CHECK-NEXT: tensor.return ()
tensor.func @update(%cache: !tensor.array<[4096], f32>, %new: !tensor.array<[4], f32>,
                    %at: !tensor.array<[4], i64>) {
  %updated = tensor.scatter %new into %cache at(%at)
  tensor.write %updated to %cache
  tensor.return ()
}
