// RUN: fuser-opt %s --push-gathers | FileCheck %s

// CHECK-LABEL: @own_row(
// CHECK: [[PICKED:%.*]] = tensor.gather %x at(%rows, %i)
// CHECK-NEXT: [[D:%.*]] = tensor.map sub([[PICKED]], %m)
// CHECK: %y = tensor.map where(%{{.*}}, [[D]], %{{.*}})
tensor.func @own_row(%x: !tensor.array<[4, 9], f32>, %i: !tensor.array<[4], i64>) {
  %m = tensor.reduce max(%x) over [1]
  %wide = tensor.broadcast %m to [4, 9] axes [0]
  %d = tensor.map sub(%x, %wide)
  %rows = tensor.iota 4
  %y = tensor.gather %d at(%rows, %i)
  tensor.return (%y)
}

// CHECK-LABEL: @any_row(
// CHECK: tensor.gather %shifted at(%j, %j)
tensor.func @any_row(%x: !tensor.array<[4, 9], f32>, %j: !tensor.array<[4], i64>) {
  %m = tensor.reduce max(%x) over [1]
  %wide = tensor.broadcast %m to [4, 9] axes [0]
  %shifted = tensor.map sub(%x, %wide)
  %y = tensor.gather %shifted at(%j, %j)
  tensor.return (%y)
}
