// RUN: fuser-opt %s --fuse-mean-var --cse | FileCheck %s

// CHECK-LABEL: @centred(
// CHECK-NOT: tensor.reduce sum
// CHECK: %{{.*}}, [[MEAN:%.*]], [[SQUARES:%.*]] = tensor.reduce mean_var(%{{.*}}, %x, %{{.*}}) over [1]
// CHECK-NEXT: tensor.return ([[MEAN]], [[SQUARES]])
tensor.func @centred(%x: !tensor.array<[4, 10], f32>) {
  %total = tensor.reduce sum(%x) over [1]
  %n = tensor.constant 10.0 : !tensor.array<[4], f32>
  %mean = tensor.map div(%total, %n)
  %wide = tensor.broadcast %mean to [4, 10] axes [0]
  %d = tensor.map sub(%x, %wide)
  %dd = tensor.map mul(%d, %d)
  %squares = tensor.reduce sum(%dd) over [1]
  tensor.return (%mean, %squares)
}

// CHECK-LABEL: @not_the_mean(
// CHECK-NOT: mean_var
tensor.func @not_the_mean(%x: !tensor.array<[4, 10], f32>) {
  %total = tensor.reduce sum(%x) over [1]
  %n = tensor.constant 9.0 : !tensor.array<[4], f32>
  %centre = tensor.map div(%total, %n)
  %wide = tensor.broadcast %centre to [4, 10] axes [0]
  %d = tensor.map sub(%x, %wide)
  %dd = tensor.map mul(%d, %d)
  %squares = tensor.reduce sum(%dd) over [1]
  tensor.return (%squares)
}
