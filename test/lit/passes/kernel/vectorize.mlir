// RUN: fuser-opt %s --vectorize | FileCheck %s

tensor.symbol n in [1, 4096]

// CHECK-LABEL: @plain_copy
// CHECK:      kernel.if tid.x < n {
// CHECK-NEXT:   kernel.copy 4 from %x[tid.x * 8] to %r[0]
// CHECK-NEXT:   kernel.copy 4 from %x[tid.x * 8 + 4] to %r[4]
// CHECK-NEXT: }
// CHECK-NOT:  kernel.for
kernel.func @plain_copy(%x: !tensor.array<[n * 8], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %r = kernel.alloc : !tensor.array<[8], f32, local>
  kernel.for v < 8 as vectorize {
    kernel.if tid.x * 8 + v < n * 8 {
      %a = kernel.load %x[tid.x * 8 + v]
      kernel.store %a to %r[v]
    }
  }
}

// The scale is loaded once, x is aligned to 8 bytes only, and the last vector may be ragged.
// CHECK-LABEL: @ragged
// CHECK:      kernel.if tid.x * 4 + 3 < n {
// CHECK-NEXT:   kernel.load %scale[0]
// CHECK:        kernel.copy 2 from %x[tid.x * 4] to %[[IN:.*]][0]
// CHECK-NEXT:   kernel.copy 2 from %x[tid.x * 4 + 2] to %[[IN]][2]
// CHECK:        kernel.for v < 4 as unroll {
// CHECK-NEXT:     kernel.load %[[IN]][v]
// CHECK:        kernel.pack 4 from %{{.*}}[0] to %[[OUT:.*]][0]
// CHECK-NEXT:   kernel.copy 4 from %[[OUT]][0] to %y[tid.x * 4]
// CHECK-NEXT: } else {
// CHECK-NEXT:   kernel.for v < 4 as unroll {
// CHECK-NEXT:     kernel.if tid.x * 4 + v < n {
kernel.func @ragged(%x: !tensor.array<[n], f32, align 8>, %scale: !tensor.array<[1], f32>,
                    %y: !tensor.array<[n], bf16>) grid [1, 1, 1] block [32, 1, 1] {
  kernel.for v < 4 as vectorize {
    kernel.if tid.x * 4 + v < n {
      %a = kernel.load %x[tid.x * 4 + v]
      %s = kernel.load %scale[0]
      %b = scalar.apply mul(%a, %s)
      %c = scalar.cast %b to bf16
      kernel.store %c to %y[tid.x * 4 + v]
    }
  }
}

// A row of unknown length may start anywhere.
// CHECK-LABEL: @unaligned_rows
// CHECK-NOT: kernel.copy
// CHECK:     kernel.for v < 4 as unroll {
// CHECK-NOT: kernel.copy
kernel.func @unaligned_rows(%x: !tensor.array<[32, n + 3], f32>) grid [1, 1, 1] block [32, 1, 1] {
  %r = kernel.alloc : !tensor.array<[4], f32, local>
  kernel.for v < 4 as vectorize {
    %a = kernel.load %x[tid.x * (n + 3) + v]
    kernel.store %a to %r[v]
  }
}

// Few vectors wrap around the end of w. The others are cut out of two aligned ones.
// CHECK-LABEL: @odd_period
// CHECK:      kernel.if {{.*}}(tid.x * 8) mod 1001 < 994{{.*}} {
// CHECK:        kernel.copy 8 from %w[{{.*}}] to %[[AROUND:.*]][0]
// CHECK-NEXT:   kernel.copy 8 from %w[{{.*}}] to %[[AROUND]][8]
// CHECK-NEXT:   kernel.shift 8 from %[[AROUND]][
kernel.func @odd_period(%w: !tensor.array<[1001], bf16>) grid [1, 1, 1] block [256, 1, 1] {
  %r = kernel.alloc : !tensor.array<[8], bf16, local>
  kernel.for v < 8 as vectorize {
    %a = kernel.load %w[(tid.x * 8 + v) mod 1001]
    kernel.store %a to %r[v]
  }
}
