// RUN: fuser-opt %s --inline --analyze-non-divisible-splits --insert-predicates --lower-to-kernel --finish | FileCheck %s

// 5 split by 3 needs a guard of its own, or element 5 would be added twice.
// CHECK-LABEL: @uneven_twice
// CHECK: kernel.if {{.*}} < 24 and {{.*}} < 5 {
iterdomain.func @uneven_twice(%x: !tensor.array<[24], f32>, %y: !tensor.array<[], f32>) schedule manual {
  iterdomain.axis i < 24
  iterdomain.split i by 5 into io, ii
  iterdomain.split ii by 3 into iio, iii
  %sum = iterdomain.stage "sum" over [i] keeps [] reduce [sum] loops [io, iio, iii] {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [] keeps [] loops [] {
    %1 = iterdomain.read %sum[]
    iterdomain.write %1 to %y[]
  }
}

// CHECK-LABEL: @even_twice
// CHECK-NOT: kernel.if
iterdomain.func @even_twice(%x: !tensor.array<[24], f32>, %y: !tensor.array<[], f32>) schedule manual {
  iterdomain.axis i < 24
  iterdomain.split i by 4 into io, ii
  iterdomain.split ii by 2 into iio, iii
  %sum = iterdomain.stage "sum" over [i] keeps [] reduce [sum] loops [io, iio, iii] {
    %0 = iterdomain.read %x[i]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [] keeps [] loops [] {
    %1 = iterdomain.read %sum[]
    iterdomain.write %1 to %y[]
  }
}

// Every tile of four steps meets the end of a row of three, so none goes without its guard.
// CHECK-LABEL: @unswitch_under_a_remainder
// CHECK-NOT: else
// CHECK:     kernel.if {{.*}} < {{.*}} {
// CHECK-NOT: else
iterdomain.func @unswitch_under_a_remainder(%x: !tensor.array<[4, 10], f32>, %y: !tensor.array<[], f32>) schedule manual {
  iterdomain.axis i < 4
  iterdomain.axis j < 10
  iterdomain.split j by 4 into jo, ji
  iterdomain.merge i, jo into m
  iterdomain.split m by 4 into mo, mi
  iterdomain.split mo by 1 into tile, one
  %sum = iterdomain.stage "sum" over [i, j] keeps [] reduce [sum] loops [tile, one: unswitch, mi, ji] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [] keeps [] loops [] {
    %1 = iterdomain.read %sum[]
    iterdomain.write %1 to %y[]
  }
}

// CHECK-LABEL: @unswitch_in_long_rows
// CHECK:     kernel.if min(250, {{.*}} + 3) < 250 {
// CHECK-NOT:   kernel.if
// CHECK:     } else {
// CHECK:       kernel.if
iterdomain.func @unswitch_in_long_rows(%x: !tensor.array<[64, 1001], f32>, %y: !tensor.array<[], f32>) schedule manual {
  iterdomain.axis i < 64
  iterdomain.axis j < 1001
  iterdomain.split j by 4 into jo, ji
  iterdomain.merge i, jo into m
  iterdomain.split m by 4 into mo, mi
  iterdomain.split mo by 1 into tile, one
  %sum = iterdomain.stage "sum" over [i, j] keeps [] reduce [sum] loops [tile, one: unswitch, mi, ji] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [] keeps [] loops [] {
    %1 = iterdomain.read %sum[]
    iterdomain.write %1 to %y[]
  }
}

// As a zero-fill flag, `tid.y == 0` would have the other threads overwrite v.
// CHECK-LABEL: @ownership_of_a_copy
// CHECK:      kernel.if tid.y == 0 {
// CHECK-NEXT:   kernel.cp_async 1 from %v[tid.x] to %vs[tid.x]{{$}}
// CHECK:      kernel.wait copy
// CHECK:      kernel.barrier block
// CHECK:      kernel.load %vs[tid.x]
iterdomain.func @ownership_of_a_copy(%x: !tensor.array<[64, 96], f32>, %v: !tensor.array<[96], f32>, %y: !tensor.array<[64, 96], f32>) schedule manual {
  iterdomain.axis i < 64
  iterdomain.axis j < 96
  iterdomain.split i by 2 into io, ii
  %vs = iterdomain.stage "vs" over [j] keeps [j] loops [j: TIDx] in shared via cp.async inline most {
    %0 = iterdomain.read %v[j]
    iterdomain.yield (%0)
  }
  %xs = iterdomain.stage "xs" over [i, j] keeps [i, j] loops [io, ii: TIDy, j: TIDx] in shared via cp.async inline most {
    %1 = iterdomain.read %x[i, j]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [io, ii: TIDy, j: TIDx] {
    %2 = iterdomain.read %xs[i, j]
    %3 = iterdomain.read %vs[j]
    %4 = scalar.apply add(%2, %3)
    iterdomain.write %4 to %y[i, j]
  }
}

// CHECK-LABEL: @ragged_tile
// CHECK: kernel.cp_async 1 from %x[{{.*}}] to %xs[tid.x] if {{.*}} < 48
iterdomain.func @ragged_tile(%x: !tensor.array<[33, 48], f32>, %y: !tensor.array<[33], f32>) schedule manual {
  iterdomain.axis i < 33
  iterdomain.axis j < 48
  iterdomain.split j by 32 into jo, ji
  %xs = iterdomain.stage "xs" over [i, j] keeps [i, j] loops [i: BIDx, jo, ji: TIDx] in shared via cp.async inline most {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %sum = iterdomain.stage "sum" over [i, j] keeps [i] reduce [sum] loops [i: BIDx, jo, ji: TIDx] {
    %1 = iterdomain.read %xs[i, j]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: BIDx] {
    %2 = iterdomain.read %sum[i]
    iterdomain.write %2 to %y[i]
  }
}

// The copy of v has taken on j, so that it can share the merged loop.
// CHECK-LABEL: @merged_broadcast
// CHECK: kernel.alloc : !tensor.array<[8], f32, local>
// CHECK: kernel.for mo < 8 {
// CHECK:   kernel.load %v[{{.*}}mi floordiv 2
// CHECK:   kernel.store {{.*}} to %y[
iterdomain.func @merged_broadcast(%v: !tensor.array<[32], f32>, %y: !tensor.array<[32, 2], f32>) schedule manual {
  iterdomain.axis i < 32
  iterdomain.axis j < 2
  iterdomain.merge i, j into m
  iterdomain.split m by 8 parts into mo, mi
  %copy = iterdomain.stage "copy" over [i, j] keeps [i, j] loops [mo, mi] inline 1 {
    %0 = iterdomain.read %v[i]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [mo, mi] {
    %1 = iterdomain.read %copy[i, j]
    iterdomain.write %1 to %y[i, j]
  }
}

// Idle threads add nothing, and only the first thread stores the sum.
// CHECK-LABEL: @idle_threads
// CHECK:      kernel.if tid.x < 5 {
// CHECK:      kernel.shuffle {{.*}} xor 1{{$}}
// CHECK:      kernel.if tid.x == 0 {
// CHECK:        kernel.store {{.*}} to %total[
// CHECK:      kernel.if tid.x == 0 {
// CHECK:        kernel.store {{.*}} to %y[
iterdomain.func @idle_threads(%x: !tensor.array<[4, 5], f32>, %y: !tensor.array<[4], f32>) schedule manual {
  iterdomain.axis i < 4
  iterdomain.axis j < 5
  iterdomain.split j by 32 into jo, ji
  %sum = iterdomain.stage "sum" over [i, j] keeps [i] reduce [sum] loops [i: unswitch, jo, ji: TIDx] inline most {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %total = iterdomain.stage "total" over [i] keeps [i] loops [i: unswitch] in shared inline most {
    %1 = iterdomain.read %sum[i]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [i] keeps [i] loops [i: unswitch] {
    %2 = iterdomain.read %total[i]
    iterdomain.write %2 to %y[i]
  }
}

// Two rows through four stages: the third turn of the prologue copies nothing, but commits.
// CHECK-LABEL: @short_loop
// CHECK:      kernel.for i.early < 3 as unroll {
// CHECK-NEXT:   kernel.if i.early < 2 {
// CHECK-NEXT:     kernel.cp_async
// CHECK-NEXT:   }
// CHECK-NEXT:   kernel.commit copy
// CHECK:      kernel.for i < 2 {
// CHECK-NEXT:   kernel.wait copy pending 2
// CHECK-NEXT:   kernel.commit copy
iterdomain.func @short_loop(%x: !tensor.array<[2, 128], f32>, %y: !tensor.array<[2, 128], f32>) schedule manual {
  iterdomain.axis i < 2
  iterdomain.axis j < 128
  %xs = iterdomain.stage "xs" over [i, j] keeps [i, j] loops [i, j: TIDx] in shared via cp.async inline most buffers 4 {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j] loops [i, j: TIDx] {
    %1 = iterdomain.read %xs[i, j]
    iterdomain.write %1 to %y[i, j]
  }
}

// CHECK-LABEL: @two_grid_reductions
// CHECK-DAG: %workspace = kernel.alloc
// CHECK-DAG: %workspace_1 = kernel.alloc
// CHECK-DAG: %arrived = kernel.alloc {{.*}} zeroed
// CHECK-DAG: %arrived_1 = kernel.alloc {{.*}} zeroed
iterdomain.func @two_grid_reductions(%x: !tensor.array<[9, 32], f32>, %y: !tensor.array<[32], f32>, %z: !tensor.array<[32], f32>) schedule manual {
  iterdomain.axis i < 9
  iterdomain.axis j < 32
  %max = iterdomain.stage "max" over [i, j] keeps [j] reduce [max] loops [i: BIDx, j: TIDx] {
    %0 = iterdomain.read %x[i, j]
    iterdomain.yield (%0)
  }
  %sum = iterdomain.stage "sum" over [i, j] keeps [j] reduce [sum] loops [i: BIDx, j: TIDx] {
    %1 = iterdomain.read %x[i, j]
    iterdomain.yield (%1)
  }
  iterdomain.stage "y" over [j] keeps [j] loops [j: TIDx] {
    %2 = iterdomain.read %max[j]
    iterdomain.write %2 to %y[j]
  }
  iterdomain.stage "z" over [j] keeps [j] loops [j: TIDx] {
    %3 = iterdomain.read %sum[j]
    iterdomain.write %3 to %z[j]
  }
}
