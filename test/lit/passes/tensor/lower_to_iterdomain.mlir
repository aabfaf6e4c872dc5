// RUN: fuser-opt %s --lower-to-iterdomain | FileCheck %s
// RUN: fuser-opt %s -p 'lower-to-iterdomain{refine=false}' | FileCheck %s --check-prefix=MANUAL

// Views end up in the index of a read, and a value needed under two maps is read for each.
// CHECK-LABEL: iterdomain.func @symmetric
// CHECK: iterdomain.stage "y" over [i, j] keeps [i, j] loops [i, j] {
// CHECK-DAG: iterdomain.read %x[i, j]
// CHECK-DAG: iterdomain.read %x[j, i]
// CHECK: iterdomain.write {{.*}} to %y[i, j]
tensor.kernel @symmetric(%x: !tensor.array<[4, 4], f32>, %y: !tensor.array<[4, 4], f32>) {
  %t = tensor.permute %x by [1, 0]
  %s = tensor.map add(%x, %t)
  tensor.write %s to %y
}

// Both stages range over the common refinement of [12, 5] and [3, 20].
// CHECK-LABEL: iterdomain.func @groups
// CHECK: iterdomain.stage "sum" over [i, j, k] keeps [i] reduce [sum]
// CHECK: iterdomain.read %x[i * 4 + j, k]
// CHECK: iterdomain.stage "y" over [i, j, k]
// CHECK: iterdomain.read %sum[i]
// MANUAL-LABEL: iterdomain.func @groups
// MANUAL: iterdomain.stage "sum" over [i, j] keeps [i]
// MANUAL: iterdomain.stage "y" over [k, l]
tensor.kernel @groups(%x: !tensor.array<[12, 5], f32>, %y: !tensor.array<[12, 5], f32>) {
  %g = tensor.reshape %x to [3, 20]
  %s = tensor.reduce sum(%g) over [1]
  %b = tensor.broadcast %s to [3, 20] axes [0]
  %d = tensor.map div(%g, %b)
  %r = tensor.reshape %d to [12, 5]
  tensor.write %r to %y
}

// A pad masks the read; an axis of size 1 is dropped, unless the schedule is manual.
// CHECK-LABEL: iterdomain.func @padded
// CHECK: iterdomain.stage "y" over [i] keeps
// CHECK: iterdomain.read %x[0, i - 1] if 0 < i and i < 4
// MANUAL-LABEL: iterdomain.func @padded
// MANUAL: iterdomain.stage "t" over [i, j]
// MANUAL: iterdomain.stage "y" over [i, j]
tensor.kernel @padded(%x: !tensor.array<[1, 3], f32>, %y: !tensor.array<[1, 5], f32>) {
  %p = tensor.pad %x before [0, 1] after [0, 1] with 0.0
  %t = tensor.tag %p as "t"
  tensor.write %t to %y
}

// An index that is data is clamped, and one out of range reads nothing.
// CHECK-LABEL: iterdomain.func @gathered
// CHECK: scalar.bind {{.*}} as g in [-1, 10]
// CHECK: iterdomain.read %x[g] if 0 < g + 1 and g < 10
tensor.kernel @gathered(%x: !tensor.array<[10], f32>, %at: !tensor.array<[4], i64>, %y: !tensor.array<[4], f32>) {
  %g = tensor.gather %x at(%at)
  tensor.write %g to %y
}

// Comparisons of positions are conditions of the index algebra.
// CHECK-LABEL: iterdomain.func @triangle
// CHECK: scalar.test i < j
tensor.kernel @triangle(%y: !tensor.array<[4, 4], i1>) {
  %n = tensor.iota 4
  %row = tensor.broadcast %n to [4, 4] axes [0]
  %column = tensor.broadcast %n to [4, 4] axes [1]
  %above = tensor.map lt(%row, %column)
  tensor.write %above to %y
}
