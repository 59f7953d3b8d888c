// A MOCK of cuBLAS: one GEMM in plain loops, on column-major matrices.
#define cudaErrorUnknown cudaError_t(999)
using cublasHandle_t = void*;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
enum { CUBLAS_OP_N, CUBLAS_OP_T, CUDA_R_16F, CUDA_R_32F, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT };

static cublasStatus_t cublasCreate(cublasHandle_t*) { return CUBLAS_STATUS_SUCCESS; }
static cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t) { return CUBLAS_STATUS_SUCCESS; }

static float element(const void* matrix, int type, int op, long start, int ld, int row, int column) {
  long at = start + (op == CUBLAS_OP_N ? row + column * ld : column + row * ld);
  return type == CUDA_R_16F ? ((const _Float16*)matrix)[at] : ((const float*)matrix)[at];
}

static cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t, int op_a, int op_b, int m, int n, int k, const float* alpha, const void* a,
    int a_type, int lda, long a_step, const void* b, int b_type, int ldb, long b_step, const float*,
    void* c, int, int ldc, long c_step, int batch, int, int) {
  for (int z = 0; z < batch; ++z) {
    for (int at = 0; at < m * n; ++at) {
      float sum = 0;
      for (int r = 0; r < k; ++r) {
        sum += element(a, a_type, op_a, z * a_step, lda, at % m, r) *
               element(b, b_type, op_b, z * b_step, ldb, r, at / m);
      }
      ((float*)c)[z * c_step + at % m + at / m * ldc] = *alpha * sum;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
