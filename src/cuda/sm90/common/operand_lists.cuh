// The sums of a wgmma instruction, for inline PTX, which takes each register by name and only literal text.
#pragma once

// Of the array `d` from element `i` on, each with the constraint `c`.
#define BLOCKSIEVE_SUMS_4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define BLOCKSIEVE_SUMS_16(c, i) \
  BLOCKSIEVE_SUMS_4(c, i), BLOCKSIEVE_SUMS_4(c, (i) + 4), BLOCKSIEVE_SUMS_4(c, (i) + 8), BLOCKSIEVE_SUMS_4(c, (i) + 12)
#define BLOCKSIEVE_SUMS_32(c, i) BLOCKSIEVE_SUMS_16(c, i), BLOCKSIEVE_SUMS_16(c, (i) + 16)

#define BLOCKSIEVE_FIRST_32                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BLOCKSIEVE_FIRST_64                                                          \
  BLOCKSIEVE_FIRST_32                                                                \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
