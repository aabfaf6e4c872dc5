// RUN: fuser-opt %s --split-input-file --verify-diagnostics --expand-sorts | FileCheck %s

// A short axis is one block.
// CHECK:      %y = tensor.sort (%x) along 1 block 512
tensor.func @f(%x: !tensor.array<[4, 300], f32>) {
  %y = tensor.sort(%x) along 1
  tensor.return (%y)
}

// -----

// A long one is merged.
// CHECK:      %{{.*}} = tensor.pad %x before [0] after [6384] with nan
// CHECK-NEXT: %{{.*}} = tensor.sort (%{{.*}}) along 0 block 8192
// CHECK:      %{{.*}} = tensor.sort (%{{.*}}) along 0 block 8192 merges
tensor.func @f(%x: !tensor.array<[10000], f32>) {
  %y = tensor.sort(%x) along 0
  tensor.return (%y)
}

// -----

// The first few of each block are sorted again.
// CHECK:      %{{.*}} = tensor.sort (%{{.*}}) along 0 block 8192 keep 5
// CHECK-NEXT: %y = tensor.sort (%{{.*}}) along 0 block 128 keep 5
tensor.func @f(%x: !tensor.array<[100000], i32>) {
  %y = tensor.sort(%x) along 0 keep 5
  tensor.return (%y)
}
