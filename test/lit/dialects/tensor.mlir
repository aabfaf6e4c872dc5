// RUN: fuser-opt %s | fuser-opt | FileCheck %s

// CHECK: tensor.symbol n in [1, 4096] hint 128
// CHECK: tensor.symbol s in [0, 9] hint 9
tensor.symbol n in [1, 4096] hint 128
tensor.symbol s in [0, 9]

// CHECK-LABEL: tensor.func @compute(
// CHECK-SAME: %x: !tensor.array<[n * 8, 4], bf16, strides [1, s], align 2>,
// CHECK-SAME: %eps: !tensor.array<[], f32, value>, %out: !tensor.array<[4], i64>)
tensor.func @compute(%x: !tensor.array<[8 * n, 4], bf16, strides [1, s], align 2>,
                     %eps: !tensor.array<[], f32, value>, %out: !tensor.array<[4], i64>) {
  // CHECK: %wide = tensor.cast %x to f32
  %wide = tensor.cast %x to f32
  // CHECK: %tiny = tensor.constant -1.0e-30 : !tensor.array<[n * 8, 4], f32>
  %tiny = tensor.constant -1.0e-30 : !tensor.array<[8 * n, 4], f32>
  // CHECK: tensor.constant -inf : !tensor.array<[], f16>
  %low = tensor.constant -inf : !tensor.array<[], f16>
  // CHECK: tensor.constant true : !tensor.array<[2], i1>
  %yes = tensor.constant true : !tensor.array<[2], i1>
  // CHECK: %sum = tensor.map add(%wide, %tiny)
  %sum = tensor.map add(%wide, %tiny)
  // CHECK: %named = tensor.tag %sum as "a*/b \22gr\C3\B6\C3\9Fe\22"
  %named = tensor.tag %sum as "a*/b \"größe\""
  // CHECK: %rows = tensor.iota n * 8
  %rows = tensor.iota 8 * n
  // CHECK: tensor.size n floordiv 4
  %count = tensor.size n floordiv 4
  // CHECK: %where = tensor.broadcast %rows to [n * 8, 4] axes [0]
  %where = tensor.broadcast %rows to [8 * n, 4] axes [0]
  // CHECK: %best, %at = tensor.reduce argmax(%named, %where) over [0]
  %best, %at = tensor.reduce argmax(%named, %where) over [0]
  // CHECK: tensor.scan sum %best along 0
  %running = tensor.scan sum %best along 0
  // CHECK: %flipped = tensor.permute %x by [1, 0]
  %flipped = tensor.permute %x by [1, 0]
  // CHECK: %gram = tensor.matmul %flipped, %x
  %gram = tensor.matmul %flipped, %x
  // CHECK: %picked = tensor.gather %gram at(%at, %at)
  %picked = tensor.gather %gram at(%at, %at)
  // CHECK: %counts = tensor.scatter %at into %out at(%at) combine add
  %counts = tensor.scatter %at into %out at(%at) combine add
  // CHECK: %flat = tensor.reshape %gram to [16]
  %flat = tensor.reshape %gram to [16]
  // CHECK: %odd = tensor.slice %flat from [15] step [-2] to [8]
  %odd = tensor.slice %flat from [15] step [-2] to [8]
  // CHECK: %padded = tensor.pad %odd before [1] after [s] with nan
  %padded = tensor.pad %odd before [1] after [s] with nan
  // CHECK: %joined = tensor.concat (%padded, %picked) along 0
  %joined = tensor.concat (%padded, %picked) along 0
  // CHECK: tensor.write %counts to %out at(%at) combine max
  tensor.write %counts to %out at(%at) combine max
  // CHECK: tensor.return (%joined, %gram) strides {{\[\[}}], [1, 4]]
  tensor.return (%joined, %gram) strides [[], [1, 4]]
}

// CHECK-LABEL: tensor.kernel @"a copy"(
// CHECK-NEXT: tensor.write %from to %to
tensor.kernel @"a copy"(%from: !tensor.array<[n], ui8>, %to: !tensor.array<[n], ui8>) {
  tensor.write %from to %to
}

// CHECK-LABEL: tensor.func @host(
// CHECK-NEXT: %scratch = tensor.empty : !tensor.array<[n], ui8>
// CHECK-NEXT: tensor.call @"a copy"(%bytes, %scratch)
// CHECK-NEXT: tensor.free %scratch
// CHECK-NEXT: tensor.return ()
tensor.func @host(%bytes: !tensor.array<[n], ui8>) {
  %scratch = tensor.empty : !tensor.array<[n], ui8>
  tensor.call @"a copy"(%bytes, %scratch)
  tensor.free %scratch
  tensor.return ()
}
