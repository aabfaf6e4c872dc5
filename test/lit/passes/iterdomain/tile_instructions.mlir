// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-to-kernel | FileCheck %s

// The right operand lies along its columns, so it is loaded transposed.
// CHECK:      kernel.ldmatrix 4 from %left[(tid.y mod 4) * 64 + tid.x * 16 + (tid.y floordiv 4) *
// CHECK-NEXT: kernel.ldmatrix 4 from %right[(tid.y mod 4) * 64 + tid.x * 16 + (tid.y floordiv 4)
// CHECK-NEXT: kernel.mma "mma.f16" 16 of %fragment[0], %fragment_1[0] into %sums[0]
// CHECK:          kernel.for pair < 2 as vectorize {
iterdomain.func @f(%a: !tensor.array<[16, 16], f16>, %b: !tensor.array<[16, 16], f16>,
    %c: !tensor.array<[16, 16], f32>) schedule manual {
  iterdomain.axis i < 16
  iterdomain.axis j < 16
  iterdomain.axis k < 16
  iterdomain.split i by 8 into half, row
  iterdomain.split j by 2 into pairs, pair
  iterdomain.split pairs by 4 into block, lane
  %left = iterdomain.stage "left" over [i, k] keeps [i, k] loops [i, k] in shared {
    %0 = iterdomain.read %a[i, k]
    iterdomain.yield (%0)
  }
  %right = iterdomain.stage "right" over [k, j] keeps [k, j] loops [k, j] in shared {
    %0 = iterdomain.read %b[k, j]
    iterdomain.yield (%0)
  }
  %sums = iterdomain.stage "sums" over [i, j, k] keeps [i, j] reduce [sum] matmul on "mma.f16"
      loops [row: TIDy, lane: TIDx, block: mma, half: mma, pair: mma, k: mma] {
    %0 = iterdomain.read %left[i, k]
    %1 = scalar.cast %0 to f32
    %2 = iterdomain.read %right[k, j]
    %3 = scalar.cast %2 to f32
    %4 = scalar.apply mul(%1, %3)
    iterdomain.yield (%4)
  }
  iterdomain.stage "c" over [i, j] keeps [i, j]
      loops [row: TIDy, lane: TIDx, block: mma, half: mma, pair: mma] {
    %0 = iterdomain.read %sums[i, j]
    iterdomain.write %0 to %c[i, j]
  }
}

// -----

// CHECK:      error: stage "sums": its mma axes are a mma.f16 only if threads hold the sums as it
iterdomain.func @f(%a: !tensor.array<[16, 16], f16>, %b: !tensor.array<[16, 16], f16>,
    %c: !tensor.array<[16, 16], f32>) schedule manual {
  iterdomain.axis i < 16
  iterdomain.axis j < 16
  iterdomain.axis k < 16
  iterdomain.split i by 8 into half, row
  iterdomain.split j by 2 into pairs, pair
  iterdomain.split pairs by 4 into block, lane
  %left = iterdomain.stage "left" over [i, k] keeps [i, k] loops [i, k] in shared {
    %0 = iterdomain.read %a[i, k]
    iterdomain.yield (%0)
  }
  %right = iterdomain.stage "right" over [k, j] keeps [k, j] loops [k, j] in shared {
    %0 = iterdomain.read %b[k, j]
    iterdomain.yield (%0)
  }
  %sums = iterdomain.stage "sums" over [i, j, k] keeps [i, j] reduce [sum] matmul on "mma.f16"
      loops [row: TIDy, lane: TIDx, half: mma, block: mma, pair: mma, k: mma] {
    %0 = iterdomain.read %left[i, k]
    %1 = scalar.cast %0 to f32
    %2 = iterdomain.read %right[k, j]
    %3 = scalar.cast %2 to f32
    %4 = scalar.apply mul(%1, %3)
    iterdomain.yield (%4)
  }
  iterdomain.stage "c" over [i, j] keeps [i, j]
      loops [row: TIDy, lane: TIDx, block: mma, half: mma, pair: mma] {
    %0 = iterdomain.read %sums[i, j]
    iterdomain.write %0 to %c[i, j]
  }
}

// -----

// CHECK:      error: stage "sums": its mma axes are a wgmma.f16 only if groups of 128 threads run
iterdomain.func @f(%a: !tensor.array<[16, 16], f16>, %b: !tensor.array<[16, 16], f16>,
    %c: !tensor.array<[16, 16], f32>) schedule manual {
  iterdomain.axis i < 16
  iterdomain.axis j < 16
  iterdomain.axis k < 16
  iterdomain.split i by 8 into half, row
  iterdomain.split j by 2 into pairs, pair
  iterdomain.split pairs by 4 into block, lane
  %left = iterdomain.stage "left" over [i, k] keeps [i, k] loops [i, k] in shared {
    %0 = iterdomain.read %a[i, k]
    iterdomain.yield (%0)
  }
  %right = iterdomain.stage "right" over [k, j] keeps [k, j] loops [k, j] in shared {
    %0 = iterdomain.read %b[k, j]
    iterdomain.yield (%0)
  }
  %sums = iterdomain.stage "sums" over [i, j, k] keeps [i, j] reduce [sum] matmul on "wgmma.f16"
      loops [row: TIDy, lane: TIDx, block: mma, half: mma, pair: mma, k: mma] {
    %0 = iterdomain.read %left[i, k]
    %1 = scalar.cast %0 to f32
    %2 = iterdomain.read %right[k, j]
    %3 = scalar.cast %2 to f32
    %4 = scalar.apply mul(%1, %3)
    iterdomain.yield (%4)
  }
  iterdomain.stage "c" over [i, j] keeps [i, j]
      loops [row: TIDy, lane: TIDx, block: mma, half: mma, pair: mma] {
    %0 = iterdomain.read %sums[i, j]
    iterdomain.write %0 to %c[i, j]
  }
}
