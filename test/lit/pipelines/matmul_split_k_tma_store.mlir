// RUN: fuser-opt %s -p default | FileCheck %s

// Only the last block of a tile runs stmatrix, and only that block runs the TMA store.
// CHECK:      kernel.let [[BEFORE_LAST:base[0-9]*]] in [-1, 0] = -(ticket floordiv 8)
// CHECK-NOT:  kernel.stmatrix
// CHECK:      kernel.if [[BEFORE_LAST]] < 0 {
// CHECK:        kernel.stmatrix
// CHECK:      kernel.fence proxy
// CHECK-NEXT: kernel.barrier block
// CHECK-NEXT: kernel.if [[BEFORE_LAST]] < 0 and tid.x == 0 {
// CHECK-NEXT:   kernel.tma_store
// CHECK-NOT:  kernel.tma_store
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
  %y_shared = iterdomain.stage "y_shared" over [i, j] keeps [i, j]
      loops [tile: BIDx, iioi: unroll, jio: unroll, iioo: TIDy, mjiioi: TIDx, jiiooo: unroll, jiiooi: matrix, iiioi: matrix, jiii: matrix]
      in shared inline 3 layout [iioo, iii, jii] swizzle 128 buffers 2 {
    %7 = iterdomain.read %sums[i, j]
    %8 = scalar.cast %7 to f16
    iterdomain.yield (%8)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j]
      loops [tile: BIDx, iioi: unroll, jio: unroll, iioo: TIDy, iii: bulk, jii: bulk] via tma {
    %9 = iterdomain.read %y_shared[i, j]
    iterdomain.write %9 to %y[i, j]
  }
}
tensor.func @matmul(%a: !tensor.array<[504, 8096], f16>, %b: !tensor.array<[8096, 136], f16, strides [1, 8096]>) {
  %0 = tensor.empty : !tensor.array<[504, 136], f16>
  tensor.call @matmul_0(%a, %b, %0)
  tensor.return (%0)
}
