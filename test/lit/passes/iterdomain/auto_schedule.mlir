// RUN: fuser-opt %s --lower-to-iterdomain --auto-schedule | FileCheck %s
// RUN: not fuser-opt %s -p 'auto-schedule{variant=99}' 2>&1 | FileCheck %s --check-prefix=VARIANT
// VARIANT: auto-schedule has variants 0 to {{[0-9]+}}, not 99

// Elementwise work is walked flat, in 16-byte vectors.
// CHECK-LABEL: iterdomain.func @flat
// CHECK-SAME: schedule automatic
// CHECK: iterdomain.merge i, j into [[M:[a-z]+]]
// CHECK: iterdomain.split [[M]] by 8
// CHECK: loops [{{.*}}: BIDx, {{.*}}: TIDx, {{.*}}: vectorize]
tensor.kernel @flat(%x: !tensor.array<[1001, 33], f16>, %y: !tensor.array<[1001, 33], f16>) {
  %e = tensor.map neg(%x)
  tensor.write %e to %y
}

// What lies in another order is computed where it is read, and goes through a padded tile.
// CHECK-LABEL: iterdomain.func @transposed
// CHECK: in shared layout [{{.*}}] padding 1
// CHECK: scalar.apply neg
// CHECK: iterdomain.stage "y"
tensor.kernel @transposed(%x: !tensor.array<[256, 128], f32>, %y: !tensor.array<[128, 256], f32>) {
  %e = tensor.map neg(%x)
  %t = tensor.permute %e by [1, 0]
  tensor.write %t to %y
}

// A row that is used twice is read once.
// CHECK-LABEL: iterdomain.func @normalized
// CHECK: iterdomain.stage "x_local"
// CHECK: iterdomain.read %x[
// CHECK-NOT: iterdomain.read %x[
tensor.kernel @normalized(%x: !tensor.array<[4096, 2048], f32>, %y: !tensor.array<[4096, 2048], f32>) {
  %s = tensor.reduce sum(%x) over [1]
  %b = tensor.broadcast %s to [4096, 2048] axes [0]
  %d = tensor.map div(%x, %b)
  tensor.write %d to %y
}

// A long one stays in the shared memory of a cluster; an odd one is shifted to aligned vectors.
// CHECK-LABEL: iterdomain.func @long_rows
// CHECK: iterdomain.split j by 4 shift i mod 4
// CHECK: : cluster{{.*}} in shared via cp.async
tensor.kernel @long_rows(%x: !tensor.array<[4096, 50257], f32>, %y: !tensor.array<[4096, 50257], f32>) {
  %s = tensor.reduce sum(%x) over [1]
  %b = tensor.broadcast %s to [4096, 50257] axes [0]
  %d = tensor.map div(%x, %b)
  tensor.write %d to %y
}

// One long sum is spread over the grid, and finished by a function of its own.
// CHECK-LABEL: iterdomain.func @total_0
// CHECK: iterdomain.stage "sum_partial" {{.*}}: BIDy
// CHECK-LABEL: iterdomain.func @total_1
// CHECK-SAME: schedule automatic
// CHECK: reduce [sum] loops [{{.*}}: TIDx
tensor.kernel @total(%x: !tensor.array<[100000000], f32>, %y: !tensor.array<[], f32>) {
  %s = tensor.reduce sum(%x) over [0]
  tensor.write %s to %y
}

// Reductions over different domains are no reason to refuse.
// CHECK-LABEL: iterdomain.func @chained_0
// CHECK: reduce [sum]
// CHECK-LABEL: iterdomain.func @chained_1
// CHECK: reduce [max]
tensor.kernel @chained(%x: !tensor.array<[64, 512], f32>, %y: !tensor.array<[], f32>) {
  %s = tensor.reduce sum(%x) over [1]
  %m = tensor.reduce max(%s) over [0]
  tensor.write %m to %y
}
