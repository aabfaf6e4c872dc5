// RUN: fuser-opt %s --keep-packed | FileCheck %s

// CHECK-LABEL: @row
// CHECK-NOT:  kernel.pin
// CHECK:      kernel.shuffle
// CHECK-NEXT: kernel.load %weight
// CHECK-NEXT: kernel.pin %row
// CHECK-NEXT: kernel.load %row
kernel.func @row(%x: !tensor.array<[256], bf16>) grid [1, 1, 1] block [32, 1, 1] {
  %row = kernel.alloc : !tensor.array<[8], bf16, local>
  %weight = kernel.alloc : !tensor.array<[8], bf16, local>
  kernel.copy 8 from %x[tid.x * 8] to %row[0]
  kernel.copy 8 from %x[0] to %weight[0]
  %a = kernel.load %row[0]
  %b = kernel.shuffle %a xor 1
  %w = kernel.load %weight[0]
  %c = kernel.load %row[0]
}
