// A runtime whose own cache holds the whole GPU, and which then needs cuBLAS and a kernel with local memory.
#include <cublas_v2.h>

#include <cstdio>
#include <vector>

constexpr int SIDE = 256, LOCAL_WORDS = 1024;

__global__ void sum_through_local_memory(float *result, int stride) {
    volatile float words[LOCAL_WORDS];
    for (int index = 0; index < LOCAL_WORDS; index++) words[index * stride % LOCAL_WORDS] = index;
    for (int index = 0; index < LOCAL_WORDS; index++) *result += words[index];
}

int main() {
    std::vector<float> ones(SIDE * SIDE, 1);
    std::vector<float *> cache;
    for (size_t bytes = 256 << 20; bytes >= 2 << 20; bytes /= 2)
        for (float *block; !cudaMalloc(&block, bytes); cache.push_back(block))
            cudaMemcpy(block, ones.data(), ones.size() * sizeof(float), cudaMemcpyHostToDevice);
    cudaGetLastError();

    cublasHandle_t handle;
    float one = 1, zero = 0, product = 0, sum = 0;
    int status = cublasCreate(&handle);
    if (!status)
        status = cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, cache.front(), SIDE,
                             cache.back(), SIDE, &zero, cache[1], SIDE);
    cudaMemcpy(&product, cache[1], sizeof product, cudaMemcpyDeviceToHost);
    sum_through_local_memory<<<1, 1>>>(cache[2], 3);
    int error = cudaGetLastError();
    cudaMemcpy(&sum, cache[2], sizeof sum, cudaMemcpyDeviceToHost);
    printf("result %d %.0f %d %.0f\n", status, product, error, sum);
}
