// RUN: fuser-opt %s --split-input-file --verify-diagnostics | FileCheck %s

// Each condition in the first kernel is the same for all who take part.
// CHECK-LABEL: kernel.func @f
kernel.func @f(%x: !tensor.array<[64], i32>) grid [2, 1, 1] block [16, 8, 1] cluster 2 {
  %own = kernel.alloc : !tensor.array<[4], f32, local>
  %flag = kernel.alloc : !tensor.array<[64], i32, shared>
  %v = scalar.constant 1.0 : f32
  kernel.if bid.x == 0 and rank == 1 {
    kernel.barrier block
  }
  kernel.for i < bid.x + 1 {
    kernel.if i < 1 {
      kernel.barrier cluster
    }
  }
  kernel.let t in [0, 127] = tid.y * 16 + tid.x
  kernel.if t < 32 * bid.x {
    %w = kernel.shuffle %v xor 1
  }
  kernel.if 1 < tid.y {
    kernel.barrier block id 1 threads 96
  }
  %ticket = kernel.load %flag[0]
  scalar.bind %ticket as turn in [0, 9]
  kernel.combine [sum] (%own) over [bid.x] owner last in [0, 1]
  kernel.if turn == last {
    kernel.barrier block
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  kernel.if tid.x < 32 {
    // CHECK: error: kernel.barrier: sits under `tid.x < 32`, which varies within the block
    kernel.barrier block
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  kernel.if tid.x < 32 {
  } else {
    // CHECK: error: kernel.barrier: sits under `tid.x < 32`, which varies within the block
    kernel.barrier block
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  kernel.for i < tid.x + 1 {
    // CHECK: error: kernel.barrier: sits under `tid.x + 1`, which varies within the block
    kernel.barrier block
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  kernel.let warp in [0, 1] = tid.x floordiv 32
  kernel.if warp == 0 {
    // CHECK: error: kernel.barrier: sits under `warp == 0`, which varies within the block
    kernel.barrier block
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] {
  %v = scalar.constant 1.0 : f32
  kernel.if tid.x < 48 {
    // CHECK: error: kernel.shuffle: sits under `tid.x < 48`, which varies within each 32 threads
    %w = kernel.shuffle %v xor 1
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] cluster 2 {
  kernel.if rank == 0 {
    // CHECK: error: kernel.barrier: sits under `rank == 0`, which varies within the cluster
    kernel.barrier cluster
  }
}

// -----
kernel.func @f(%x: !tensor.array<[64], i32>) grid [2, 1, 1] block [64, 1, 1] {
  %mine = kernel.load %x[tid.x]
  scalar.bind %mine as b in [0, 1]
  kernel.if b == 0 {
    // CHECK: error: kernel.barrier: sits under `b == 0`, which varies within the block
    kernel.barrier block
  }
}

// -----
kernel.func @f(%x: !tensor.array<[64], i32>) grid [2, 1, 1] block [64, 1, 1] {
  %one = scalar.constant 1 : i32
  %ticket = kernel.atomic add %one to %x[0]
  scalar.bind %ticket as b in [0, 99]
  kernel.if b == 0 {
    // CHECK: error: kernel.barrier: sits under `b == 0`, which varies within the block
    kernel.barrier block
  }
}

// -----
kernel.func @f() grid [2, 1, 1] block [64, 1, 1] cluster 2 {
  %flag = kernel.alloc : !tensor.array<[64], i32, shared>
  %ours = kernel.load %flag[0]
  scalar.bind %ours as b in [0, 1]
  kernel.if b == 0 {
    // CHECK: error: kernel.barrier: sits under `b == 0`, which varies within the cluster
    kernel.barrier cluster
  }
}
