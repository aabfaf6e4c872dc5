// RUN: fuser-opt %s -p default | FileCheck %s

// Two blocks share the K of each tile. The first does not read the workspace; the last does not
// write it, and alone writes the result. The sums start from a float32 zero.
// CHECK:      kernel.alloc : !tensor.array<[131072], f32>
// CHECK:      scalar.bind %{{.*}} as ticket in [0, 15]
// CHECK:      scalar.constant 0.0 : f32
// CHECK:      kernel.mma "wgmma.f16" 128
// CHECK:      kernel.if 0 < ticket floordiv 8 {
// CHECK:        kernel.spin
// CHECK:        kernel.copy 4 from %workspace
// CHECK:      kernel.if ticket floordiv 8 < 1 {
// CHECK:        kernel.copy 4 from %sums[{{.*}}] to %workspace
// CHECK-NOT:    to %y
// CHECK:      kernel.if 0 < ticket floordiv 8 {
// CHECK:        to %y
iterdomain.func @matmul_0(%a: !tensor.array<[504, 8096], f16>, %b: !tensor.array<[8096, 136], f16, strides [1, 8096]>, %y: !tensor.array<[504, 136], f16>) schedule automatic resident 1 {
  iterdomain.axis i < 504
  iterdomain.axis k < 8096
  iterdomain.axis j < 136
  iterdomain.split k by 64 into ko, ki
  iterdomain.split ko by 2 parts into koo, koi
  iterdomain.split i by 128 into io, ii
  iterdomain.split j by 128 into jo, ji
  iterdomain.split io by 4 into ioo, ioi
  iterdomain.merge ioo, jo into ioojo
  iterdomain.merge ioojo, ioi into tile
  iterdomain.split ii by 64 into iio, iii
  iterdomain.split iio by 1 into iioo, iioi
  iterdomain.split ji by 64 into jio, jii
  iterdomain.split iii by 8 into iiio, iiii
  iterdomain.split iiio by 2 into iiioo, iiioi
  iterdomain.split jii by 2 into jiio, jiii
  iterdomain.split jiio by 4 into jiioo, jiioi
  iterdomain.split jiioo by 2 into jiiooo, jiiooi
  iterdomain.merge iiioo, iiii into m
  iterdomain.merge m, jiioi into mjiioi
  iterdomain.split ki by 64 into kio, kii
  iterdomain.split ki by 16 into kio_2, kii_2
  %a_shared = iterdomain.stage "a_shared" over [i, jo, k] keeps [i, jo, k]
      loops [tile: BIDx, koi, koo: BIDy, kio: bulk, ii: bulk, kii: bulk]
      in shared via tma inline 2 layout [kio, ii, kii] swizzle 128 buffers 4 specialized {
    %0 = iterdomain.read %a[i, k]
    iterdomain.yield (%0)
  }
  %b_shared = iterdomain.stage "b_shared" over [io, j, k] keeps [io, j, k]
      loops [tile: BIDx, koi, koo: BIDy, kio: bulk, ji: bulk, kii: bulk]
      in shared via tma inline 2 layout [kio, ji, kii] swizzle 128 buffers 4 specialized {
    %1 = iterdomain.read %b[k, j]
    iterdomain.yield (%1)
  }
  %sums = iterdomain.stage "sums" over [i, j, k] keeps [i, j] reduce [sum] matmul
      loops [tile: BIDx, koi, koo: BIDy, iioo: TIDy, mjiioi: TIDx, kio_2: unroll, iioi: unroll, jio: mma, jiiooo: mma, jiiooi: mma, iiioi: mma, jiii: mma, kii_2: mma] inline 1 serial {
    %2 = iterdomain.read %a_shared[i, jo, k]
    %3 = scalar.cast %2 to f32
    %4 = iterdomain.read %b_shared[io, j, k]
    %5 = scalar.cast %4 to f32
    %6 = scalar.apply mul(%3, %5)
    iterdomain.yield (%6)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j]
      loops [tile: BIDx, iioi: unroll, jio: unroll, iioo: TIDy, mjiioi: TIDx, jiiooo: unroll, jiiooi: unroll, iiioi: unroll, jiii: vectorize] {
    %7 = iterdomain.read %sums[i, j]
    %8 = scalar.cast %7 to f16
    iterdomain.write %8 to %y[i, j]
  }
}
tensor.func @matmul(%a: !tensor.array<[504, 8096], f16>, %b: !tensor.array<[8096, 136], f16, strides [1, 8096]>) {
  %0 = tensor.empty : !tensor.array<[504, 136], f16>
  tensor.call @matmul_0(%a, %b, %0)
  tensor.return (%0)
}
