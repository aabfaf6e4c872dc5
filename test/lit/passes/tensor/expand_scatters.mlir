// RUN: fuser-opt %s --expand-scatters | FileCheck %s

// CHECK-LABEL: @one_per_row(
// CHECK-NOT: tensor.scatter
// CHECK: [[HIT:%.*]] = tensor.map eq(
// CHECK-NEXT: %y = tensor.map where([[HIT]], %{{.*}}, %x)
tensor.func @one_per_row(%x: !tensor.array<[4, 9], f32>, %u: !tensor.array<[4], f32>,
                         %i: !tensor.array<[4], i64>) {
  %rows = tensor.iota 4
  %y = tensor.scatter %u into %x at(%rows, %i)
  tensor.return (%y)
}

// CHECK-LABEL: @anywhere(
// CHECK-NEXT: tensor.scatter
tensor.func @anywhere(%base: !tensor.array<[9], f32>, %new: !tensor.array<[4], f32>,
                      %at: !tensor.array<[4], i64>) {
  %z = tensor.scatter %new into %base at(%at)
  tensor.return (%z)
}

// CHECK-LABEL: @in_place(
// CHECK: tensor.scatter
tensor.func @in_place(%cache: !tensor.array<[4, 9], f32>, %k: !tensor.array<[4], f32>,
                      %position: !tensor.array<[4], i64>) {
  %heads = tensor.iota 4
  %updated = tensor.scatter %k into %cache at(%heads, %position)
  tensor.write %updated to %cache
  tensor.return ()
}
