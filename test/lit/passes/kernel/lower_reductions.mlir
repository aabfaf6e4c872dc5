// RUN: fuser-opt %s --lower-reductions | FileCheck %s

// CHECK-LABEL: @one_warp
// CHECK-NOT:     shared
// CHECK-COUNT-5: kernel.shuffle
// CHECK-NOT:     kernel.combine
kernel.func @one_warp() grid [1, 1, 1] block [32, 1, 1] {
  %sum = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.combine [sum] (%sum) over [tid.x]
}

// CHECK-LABEL: @four_warps
// CHECK: %partials = kernel.alloc : !tensor.array<[4], f32, shared>
// CHECK: kernel.if tid.x mod 32 == 0 {
// CHECK:   kernel.store %{{.*}} to %partials[tid.x floordiv 32]
// CHECK: kernel.load %partials[
kernel.func @four_warps() grid [1, 1, 1] block [128, 1, 1] {
  %sum = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.combine [sum] (%sum) over [tid.x]
}

// No block exits while another still reads its memory.
// CHECK-LABEL: @cluster
// CHECK: kernel.barrier cluster for shared
// CHECK: kernel.load %posted[{{.*}}] of
// CHECK: kernel.barrier cluster only arrive{{$}}
// CHECK: kernel.barrier cluster only wait
kernel.func @cluster() grid [1, 1, 1] block [32, 1, 1] cluster 4 {
  %sum = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.combine [sum] (%sum) over [rank]
}

// The last block to arrive merges, so none waits.
// CHECK-LABEL: @last_block
// CHECK-NOT: cooperative
// CHECK:     kernel.atomic add %{{.*}} to %arrived[0] ordered
// CHECK-NOT: kernel.spin
// CHECK:     kernel.if 0 < last {
kernel.func @last_block() grid [9, 1, 1] block [32, 1, 1] {
  %sum = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.combine [sum] (%sum) over [bid.x] owner last in [0, 1]
}

// CHECK-LABEL: @all_blocks
// CHECK-SAME: cooperative
// CHECK:      kernel.spin %arrived[0] until 9
kernel.func @all_blocks() grid [9, 1, 1] block [32, 1, 1] {
  %sum = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.combine [sum] (%sum) over [bid.x]
}

// The store of the result shows that the loads are over, so a cheap arrival is enough.
// CHECK-LABEL: @cluster_of_equal_threads
// CHECK: kernel.load %posted[{{.*}}] of
// CHECK: kernel.store %{{.*}} to %results
// CHECK: kernel.barrier cluster only arrive for shared
kernel.func @cluster_of_equal_threads() grid [1, 1, 1] block [32, 1, 1] cluster 4 {
  %sum = kernel.alloc : !tensor.array<[1], f32, local>
  kernel.combine [sum] (%sum) over [rank] same [tid.x]
}
