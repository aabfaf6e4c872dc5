// RUN: fuser-opt %s --write-concat-parts | FileCheck %s

// CHECK-LABEL: @halves(
// CHECK-NOT: tensor.concat
// CHECK: [[FIRST:%.*]] = tensor.cast %x to f16
// CHECK-NEXT: tensor.write [[FIRST]] to %out at(
// CHECK: tensor.slice %{{.*}} from [0, 16] step [1, 1] to [4, 16]
// CHECK: [[SECOND:%.*]] = tensor.cast %e to f16
// CHECK-NEXT: tensor.write [[SECOND]] to %out at(
tensor.kernel @halves(%x: !tensor.array<[4, 16], f32>, %out: !tensor.array<[4, 32], f16>) {
  %e = tensor.map exp(%x)
  %y = tensor.concat (%x, %e) along 1
  %h = tensor.cast %y to f16
  tensor.write %h to %out
}

// Apart, each part would fill only half of each sector.
// CHECK-LABEL: @interleaved(
// CHECK: tensor.concat
tensor.kernel @interleaved(%x: !tensor.array<[64, 1], f32>, %out: !tensor.array<[64, 2], f32>) {
  %e = tensor.map exp(%x)
  %y = tensor.concat (%x, %e) along 1
  tensor.write %y to %out
}
