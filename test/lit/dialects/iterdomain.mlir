// RUN: fuser-opt %s | fuser-opt | FileCheck %s

// CHECK: iterdomain.func @f(%x: {{.*}}) schedule manual resident 2 {
iterdomain.func @f(%x: !tensor.array<[6, 10], i32>, %y: !tensor.array<[6], i32>) schedule manual resident 2 {
  // CHECK: iterdomain.axis i < 6
  iterdomain.axis i < 6
  iterdomain.axis j < 10
  // CHECK: iterdomain.split j by 4 shift i mod 4 into jo, ji is guarded
  iterdomain.split j by 4 shift i mod 4 into jo, ji is guarded
  // CHECK: iterdomain.split i by 2 parts into io, ii
  iterdomain.split i by 2 parts into io, ii
  // CHECK: iterdomain.swizzle jo, ji into a, b
  iterdomain.swizzle jo, ji into a, b
  // CHECK: iterdomain.merge a, b into m
  iterdomain.merge a, b into m
  // CHECK: "a \22copy\22" over [i, j] keeps [i, j] loops [io: BIDx, ii, m: TIDx] in shared via cp.async inline most layout [a, b] padding 1 buffers 2 guard [j] owner [TIDy] {
  %c = iterdomain.stage "a \22copy\22" over [i, j] keeps [i, j] loops [io: BIDx, ii, m: TIDx] in shared via cp.async inline most layout [a, b] padding 1 buffers 2 guard [j] owner [TIDy] {
    // CHECK: iterdomain.read %x[i, j] if j < 9
    %0 = iterdomain.read %x[i, j] if j < 9
    iterdomain.yield (%0)
  }
  // CHECK: keeps [i] reduce [sum] loops [io: BIDx, ii, j: BIDy] inline 2 serial {
  %s = iterdomain.stage "s" over [i, j] keeps [i] reduce [sum] loops [io: BIDx, ii, j: BIDy] inline 2 serial {
    %1 = iterdomain.read %c[i, j]
    iterdomain.yield (%1)
  }
  // CHECK: loops [i] launch 1 {
  iterdomain.stage "y" over [i] keeps [i] loops [i] launch 1 {
    %2 = iterdomain.read %s[i]
    // CHECK: iterdomain.write %2 to %y[i] if 0 < i combine add
    iterdomain.write %2 to %y[i] if 0 < i combine add
  }
}
