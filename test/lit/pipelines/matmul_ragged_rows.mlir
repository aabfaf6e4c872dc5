// RUN: fuser-opt %s -p default | FileCheck %s

// 88 rows are no multiple of 16. Every warp runs stmatrix, and the map keeps the store in bounds.
// CHECK:     kernel.tensor_map %y shape [88, 256] strides [256, 1] box [64, 64] swizzle 128
// CHECK:     kernel.mma "wgmma.bf16" 256
// CHECK:     kernel.wait bulk pending 1
// CHECK-NOT: kernel.if
// CHECK:     kernel.stmatrix 4
// CHECK:     kernel.tma_store
iterdomain.func @matmul_0(%a: !tensor.array<[88, 72], bf16>, %b: !tensor.array<[72, 256], bf16, strides [1, 72]>, %y: !tensor.array<[88, 256], bf16>) schedule automatic resident 1 {
  iterdomain.axis i < 88
  iterdomain.axis k < 72
  iterdomain.axis j < 256
  iterdomain.split k by 64 into ko, ki
  iterdomain.split i by 128 into io, ii
  iterdomain.split j by 256 into jo, ji
  iterdomain.split io by 1 into ioo, ioi
  iterdomain.merge ioo, jo into ioojo
  iterdomain.merge ioojo, ioi into tile
  iterdomain.split tile by 1 into tileo, tilei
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
      loops [tilei: BIDx, tileo, ko, kio: bulk, ii: bulk, kii: bulk]
      in shared via tma inline 3 layout [kio, ii, kii] swizzle 128 buffers 4 specialized {
    %0 = iterdomain.read %a[i, k]
    iterdomain.yield (%0)
  }
  %b_shared = iterdomain.stage "b_shared" over [io, j, k] keeps [io, j, k]
      loops [tilei: BIDx, tileo, ko, kio: bulk, ji: bulk, kii: bulk]
      in shared via tma inline 3 layout [kio, ji, kii] swizzle 128 buffers 4 specialized {
    %1 = iterdomain.read %b[k, j]
    iterdomain.yield (%1)
  }
  %sums = iterdomain.stage "sums" over [i, j, k] keeps [i, j] reduce [sum] matmul
      loops [tilei: BIDx, tileo, ko, iioo: TIDy, mjiioi: TIDx, kio_2: unroll, iioi: unroll, jio: mma, jiiooo: mma, jiiooi: mma, iiioi: mma, jiii: mma, kii_2: mma] inline 2 {
    %2 = iterdomain.read %a_shared[i, jo, k]
    %3 = scalar.cast %2 to f32
    %4 = iterdomain.read %b_shared[io, j, k]
    %5 = scalar.cast %4 to f32
    %6 = scalar.apply mul(%3, %5)
    iterdomain.yield (%6)
  }
  %y_shared = iterdomain.stage "y_shared" over [i, j] keeps [i, j]
      loops [tilei: BIDx, tileo, iioi: unroll, jio: unroll, iioo: TIDy, mjiioi: TIDx, jiiooo: unroll, jiiooi: matrix, iiioi: matrix, jiii: matrix]
      in shared inline 4 layout [iioo, iii, jii] swizzle 128 buffers 2 {
    %7 = iterdomain.read %sums[i, j]
    %8 = scalar.cast %7 to bf16
    iterdomain.yield (%8)
  }
  iterdomain.stage "y" over [i, j] keeps [i, j]
      loops [tilei: BIDx, tileo, iioi: unroll, jio: unroll, iioo: TIDy, iii: bulk, jii: bulk] via tma {
    %9 = iterdomain.read %y_shared[i, j]
    iterdomain.write %9 to %y[i, j]
  }
}
tensor.func @matmul(%a: !tensor.array<[88, 72], bf16>, %b: !tensor.array<[72, 256], bf16, strides [1, 72]>) {
  %0 = tensor.empty : !tensor.array<[88, 256], bf16>
  tensor.call @matmul_0(%a, %b, %0)
  tensor.return (%0)
}
