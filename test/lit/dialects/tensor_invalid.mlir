// RUN: fuser-opt %s --split-input-file --verify-diagnostics | FileCheck %s

tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %y: !tensor.array<[6], f32>) {
  // CHECK: error: tensor.map: operands need one shape
  %z = tensor.map add(%x, %y)
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: {{.*}}frobnicate
  %z = tensor.map frobnicate(%x)
}

// -----
tensor.kernel @f() {
  // CHECK: error: tensor.constant: nan is no integer
  %z = tensor.constant nan : !tensor.array<[], i32>
}

// -----
tensor.kernel @f() {
  // CHECK: error: expected an array, not i32
  %z = tensor.constant 1 : i32
}

// -----
tensor.kernel @f() {
  // CHECK: error: tensor.iota: the extent may be negative
  %z = tensor.iota -1
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.reduce: [2] exceeds rank 2
  %z = tensor.reduce sum(%x) over [2]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.reduce: [0, 0] repeats an axis
  %z = tensor.reduce sum(%x) over [0, 0]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.reduce: argmax takes 2 operands
  %z = tensor.reduce argmax(%x) over [0]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.reduce: a position is an i64
  %z:2 = tensor.reduce argmax(%x, %x) over [0]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.reduce: needs one float type
  %z:2 = tensor.reduce max_sum_exp(%i, %i) over [0]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4], bf16>) {
  // CHECK: error: tensor.reduce: cast narrow floats to f32 first
  %z = tensor.reduce sum(%x) over [0]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4], bf16>) {
  // CHECK: error: tensor.scan: cast narrow floats to f32 first
  %z = tensor.scan sum %x along 0
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.matmul: cannot multiply f32 by i64
  %z = tensor.matmul %x, %i
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %y: !tensor.array<[2, 6, 4], f32>) {
  // CHECK: error: tensor.matmul: batch axes differ
  %z = tensor.matmul %x, %y
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.matmul: K is 6 and 4
  %z = tensor.matmul %x, %x
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.gather: needs an index for each of 2 axes
  %z = tensor.gather %x at(%i)
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.gather: <[4, 6], f32> is no index here
  %z = tensor.gather %x at(%x, %x)
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.scatter: cannot put i64 in f32
  %z = tensor.scatter %i into %x at(%i, %i)
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.scatter: only i32 and i64 can combine
  %z = tensor.scatter %x into %x at(%i, %i) combine max
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.broadcast: the source's shape is not [4, 5]
  %z = tensor.broadcast %x to [4, 5, 6] axes [0, 1]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.reshape: 24 elements cannot become 25
  %z = tensor.reshape %x to [25]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.reshape: [-4, -6] is no shape
  %z = tensor.reshape %x to [-4, -6]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.permute: needs each axis once
  %z = tensor.permute %x by [0, 0]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.slice: needs a start, a step and an extent for each axis
  %z = tensor.slice %x from [0] step [1] to [4]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.slice: 7 is outside [0, 6)
  %z = tensor.slice %x from [0, 1] step [1, 2] to [4, 4]
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.pad: needs widths for each axis
  %z = tensor.pad %x before [0] after [0] with 0.0
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.pad: a width is negative
  %z = tensor.pad %x before [0, -1] after [0, 0] with 0.0
}

// -----
tensor.kernel @f() {
  // CHECK: error: tensor.concat: needs an operand
  %z = tensor.concat () along 0
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.concat: operands may differ only along axis 0
  %z = tensor.concat (%x, %i) along 0
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  %z = tensor.map neg(%x)
  // CHECK: error: tensor.write: the target must be an argument
  tensor.write %x to %z
}

// -----
tensor.kernel @f(%x: !tensor.array<[], f32, value>) {
  // CHECK: error: tensor.write: the target must be in global memory
  tensor.write %x to %x
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %i: !tensor.array<[3], i64>) {
  // CHECK: error: tensor.write: cannot store i64 in f32
  tensor.write %i to %x
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>, %y: !tensor.array<[6], f32>) {
  // CHECK: error: tensor.write: cannot store <[6], f32> in <[4, 6], f32>
  tensor.write %y to %x
}

// -----
tensor.kernel @f(%x: !tensor.array<[4, 6], f32>) {
  // CHECK: error: tensor.return: belongs in tensor.func
  tensor.return (%x)
}

// -----
tensor.kernel @f() {
  // CHECK: error: tensor.empty: allocates global memory only
  %z = tensor.empty : !tensor.array<[4], f32, shared>
}

// -----
// CHECK: error: tensor.func must end in tensor.return
tensor.func @f() {
}

// -----
tensor.func @f() {
  // CHECK: error: tensor.return: must come last
  tensor.return ()
  tensor.return ()
}

// -----
tensor.func @f(%x: !tensor.array<[4], f32>) {
  // CHECK: error: tensor.return: needs strides for all or none
  tensor.return (%x, %x) strides [[1]]
}

// -----
tensor.func @f(%x: !tensor.array<[4], f32>) {
  // CHECK: error: tensor.return: needs a stride for each axis
  tensor.return (%x) strides [[1, 4]]
}

// -----
// CHECK: error: tensor.kernel: an argument cannot be in local memory
tensor.kernel @f(%x: !tensor.array<[4], f32, local>) {}

// -----
tensor.kernel @f() {
  // CHECK: error: tensor.kernel: belongs directly in the module
  tensor.kernel @g() {}
}

// -----
tensor.func @f() {
  %scratch = tensor.empty : !tensor.array<[2], f32>
  tensor.free %scratch
  // CHECK: error: tensor.return: uses an array after its tensor.free
  tensor.return (%scratch)
}
