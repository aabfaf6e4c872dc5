// RUN: fuser-opt %s --fuse-multiply-adds | FileCheck %s

// CHECK-LABEL: @single_use(
// CHECK-NEXT: %y = tensor.map fma(%a, %b, %c)
// CHECK-NEXT: [[NEGATED:%.*]] = tensor.map neg(%c)
// CHECK-NEXT: %z = tensor.map fma(%a, [[NEGATED]], %y)
tensor.func @single_use(%a: !tensor.array<[8], f32>, %b: !tensor.array<[8], f32>,
                        %c: !tensor.array<[8], f32>) {
  %p = tensor.map mul(%a, %b)
  %y = tensor.map add(%p, %c)
  %q = tensor.map mul(%a, %c)
  %z = tensor.map sub(%y, %q)
  tensor.return (%z)
}

// The maximum sees the rounded product, so the difference must too. A half product rounds.
// CHECK-LABEL: @kept(
// CHECK-NOT: fma
tensor.func @kept(%x: !tensor.array<[8], f32>, %h: !tensor.array<[8], f16>) {
  %t = tensor.map mul(%x, %x)
  %top = tensor.reduce max(%t) over [0]
  %wide = tensor.broadcast %top to [8] axes []
  %d = tensor.map sub(%t, %wide)
  %hh = tensor.map mul(%h, %h)
  %g = tensor.map add(%hh, %h)
  tensor.return (%d, %g)
}
