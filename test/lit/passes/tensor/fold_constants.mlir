// RUN: fuser-opt %s --fold-constants | FileCheck %s

// CHECK-LABEL: @literals(
// CHECK-NEXT: %sum = tensor.constant -56 : !tensor.array<[2, 8], i8>
// CHECK-NEXT: tensor.return (%sum)
tensor.func @literals() {
  %hundred = tensor.constant 100 : !tensor.array<[8], i8>
  %wide = tensor.broadcast %hundred to [2, 8] axes [1]
  %sum = tensor.map add(%wide, %wide)
  tensor.return (%sum)
}

// Adding 0.0 changes -0.0, and a third has no exact reciprocal.
// CHECK-LABEL: @identities(
// CHECK: %plus = tensor.map add(%x, %zero)
// CHECK: [[QUARTER:%.*]] = tensor.constant 0.25
// CHECK: %fourth = tensor.map mul(%x, [[QUARTER]])
// CHECK: %third = tensor.map div(%x, %three)
// CHECK: tensor.return (%x, %plus, %fourth, %third)
tensor.func @identities(%x: !tensor.array<[8], f32>) {
  %zero = tensor.constant 0.0 : !tensor.array<[8], f32>
  %one = tensor.constant 1.0 : !tensor.array<[8], f32>
  %three = tensor.constant 3.0 : !tensor.array<[8], f32>
  %four = tensor.constant 4.0 : !tensor.array<[8], f32>
  %times = tensor.map mul(%one, %x)
  %plus = tensor.map add(%x, %zero)
  %fourth = tensor.map div(%x, %four)
  %third = tensor.map div(%x, %three)
  tensor.return (%times, %plus, %fourth, %third)
}

// A cast there and back goes only if it rounds nothing.
// CHECK-LABEL: @casts(
// CHECK: tensor.return (%h, %rounded)
tensor.func @casts(%h: !tensor.array<[8], bf16>, %f: !tensor.array<[8], f32>) {
  %up = tensor.cast %h to f32
  %same = tensor.cast %up to bf16
  %down = tensor.cast %f to bf16
  %rounded = tensor.cast %down to f32
  tensor.return (%same, %rounded)
}

// A negation of integers has one spelling, whose CUDA form avoids a fault of ptxas.
// CHECK-LABEL: @negations(
// CHECK-COUNT-2: tensor.map neg(%x)
tensor.func @negations(%x: !tensor.array<[4], i32>) {
  %zero = tensor.constant 0 : !tensor.array<[4], i32>
  %minus_one = tensor.constant -1 : !tensor.array<[4], i32>
  %a = tensor.map sub(%zero, %x)
  %b = tensor.map mul(%minus_one, %x)
  tensor.return (%a, %b)
}
