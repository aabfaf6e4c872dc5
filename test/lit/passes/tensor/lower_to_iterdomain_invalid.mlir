// RUN: fuser-opt %s --split-input-file --verify-diagnostics --lower-to-iterdomain | FileCheck %s

// Each thread holds its own results of a sort, so no view can move them.
// CHECK: error: tensor.sort: its kernel can only use and store its results element by element
tensor.kernel @reversed(%x: !tensor.array<[64], f32>, %y: !tensor.array<[64], f32>) {
  %s = tensor.sort(%x) along 0 block 64
  %r = tensor.slice %s from [63] step [-1] to [64]
  tensor.write %r to %y
}

// -----

// CHECK: error: tensor.sort: its kernel can only use and store its results element by element
tensor.kernel @scattered(%x: !tensor.array<[64], f32>, %at: !tensor.array<[64], i64>, %y: !tensor.array<[64], f32>) {
  %s = tensor.sort(%x) along 0 block 64
  tensor.write %s to %y at(%at)
}

// -----

// CHECK: error: tensor.scan cannot be in a kernel; expand it before segment
tensor.kernel @scanned(%x: !tensor.array<[64], f32>, %y: !tensor.array<[64], f32>) {
  %s = tensor.scan sum %x along 0
  tensor.write %s to %y
}

// -----

// CHECK: error: tensor.write: an array may be empty; run remove-empty-arrays
tensor.kernel @empty(%x: !tensor.array<[0], f32>, %y: !tensor.array<[0], f32>) {
  tensor.write %x to %y
}
