// RUN: fuser-opt %s --hoist-reciprocals | FileCheck %s

// CHECK-LABEL: @root(
// CHECK-NEXT: [[R:%.*]] = tensor.map rsqrt(%v)
// CHECK-NEXT: [[WIDE:%.*]] = tensor.broadcast [[R]]
// CHECK-NEXT: %y = tensor.map mul(%x, [[WIDE]])
tensor.func @root(%x: !tensor.array<[4, 64], f32>, %v: !tensor.array<[4], f32>) {
  %d = tensor.map sqrt(%v)
  %w = tensor.broadcast %d to [4, 64] axes [0]
  %y = tensor.map div(%x, %w)
  tensor.return (%y)
}

// CHECK-LABEL: @any_divisor(
// CHECK: tensor.map abs(%scale)
// CHECK: tensor.map reciprocal(
// CHECK-NOT: tensor.map div
// CHECK: %scaled = tensor.map fma(
tensor.func @any_divisor(%x: !tensor.array<[4, 64], f32>, %scale: !tensor.array<[4], f32>) {
  %w = tensor.broadcast %scale to [4, 64] axes [0]
  %scaled = tensor.map div(%x, %w)
  tensor.return (%scaled)
}

// CHECK-LABEL: @literal(
// CHECK: tensor.constant 0.3333331
// CHECK-NEXT: %third = tensor.map fma(
tensor.func @literal(%x: !tensor.array<[64], f32>) {
  %three = tensor.constant 3.0 : !tensor.array<[64], f32>
  %third = tensor.map div(%x, %three)
  tensor.return (%third)
}

// CHECK-LABEL: @floored(
// CHECK: %q = tensor.map div(
tensor.func @floored(%x: !tensor.array<[64], f32>) {
  %tenth = tensor.constant 0.1 : !tensor.array<[64], f32>
  %q = tensor.map div(%x, %tenth)
  %n = tensor.map neg(%q)
  %steps = tensor.map floor(%n)
  tensor.return (%steps)
}

// A difference magnifies the error of a quotient, so a test of its sign is a comparison.
// CHECK-LABEL: @sign_of_a_difference(
// CHECK: tensor.map div(
tensor.func @sign_of_a_difference(%x: !tensor.array<[4, 64], f32>, %v: !tensor.array<[4], f32>) {
  %d = tensor.map sqrt(%v)
  %w = tensor.broadcast %d to [4, 64] axes [0]
  %q = tensor.map div(%x, %w)
  %e = tensor.map sub(%q, %x)
  %zero = tensor.constant 0.0 : !tensor.array<[4, 64], f32>
  %y = tensor.map ge(%e, %zero)
  tensor.return (%y)
}
