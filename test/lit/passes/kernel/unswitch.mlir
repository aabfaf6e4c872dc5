// RUN: fuser-opt %s --unswitch | FileCheck %s

tensor.symbol n in [1, 4096]

// CHECK-LABEL: @tile
// CHECK:      kernel.if bid.x * 128 + tid.x + 96 < n {
// CHECK-NEXT:   kernel.for j < 4 as unroll {
// CHECK-NEXT:     kernel.if tid.y == 0 {
// CHECK:      } else {
// CHECK-NEXT:   kernel.for j < 4 as unroll {
// CHECK-NEXT:     kernel.if bid.x * 128 + j * 32 + tid.x < n and tid.y == 0 {
kernel.func @tile(%y: !tensor.array<[n], f32>) grid [32, 1, 1] block [32, 2, 1] {
  %zero = scalar.constant 0.0 : f32
  kernel.for j < 4 as unswitch {
    kernel.if bid.x * 128 + j * 32 + tid.x < n and tid.y == 0 {
      kernel.store %zero to %y[bid.x * 128 + j * 32 + tid.x]
    }
  }
}

// A tile of four steps through rows of 251 vectors. Its last step is not its rightmost.
// CHECK-LABEL: @remainder
// CHECK:      kernel.if min((i * 4) mod 251 + 3, 250) < 250 {
// CHECK-NOT:    kernel.if
// CHECK:      } else {
kernel.func @remainder(%x: !tensor.array<[64, 1001], f32>) grid [1, 1, 1] block [1, 1, 1] {
  kernel.for i < 4016 {
    kernel.for j < 4 as unswitch {
      kernel.for k < 4 {
        kernel.if (i * 4 + j) mod 251 * 4 + k < 1001 {
          %a = kernel.load %x[(i * 4 + j) floordiv 251 * 1001 + (i * 4 + j) mod 251 * 4 + k]
        }
      }
    }
  }
}

// All threads must reach the same barrier.
// CHECK-LABEL: @uniform
// CHECK: kernel.if bid.x * 64 + 63 < n {
kernel.func @uniform(%x: !tensor.array<[n], f32>) grid [64, 1, 1] block [32, 1, 1] {
  kernel.for j < 2 as unswitch {
    %a = kernel.load %x[bid.x * 64 + j * 32 + tid.x] if bid.x * 64 + j * 32 + tid.x < n
    kernel.barrier block
  }
}

// Each iteration of a long loop is a tile.
// CHECK-LABEL: @long_loop
// CHECK:      kernel.for i < {{.*}} {
// CHECK-NEXT:   kernel.if i * 4 + 3 < n {
kernel.func @long_loop(%x: !tensor.array<[n], f32>) grid [1, 1, 1] block [1, 1, 1] {
  kernel.for i < (n + 3) floordiv 4 as unswitch {
    kernel.for j < 4 {
      %a = kernel.load %x[i * 4 + j] if i * 4 + j < n
    }
  }
}
