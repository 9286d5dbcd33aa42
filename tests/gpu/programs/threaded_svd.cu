// Fifty threads, each with a cuSOLVER handle and a singular value decomposition whose answer is known.
#include <cusolverDn.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <thread>
#include <vector>

constexpr int THREADS = 50, SIDE = 512;

static bool decompose(float largest) {
    std::vector<float> diagonal(SIDE * SIDE);
    for (int index = 0; index < SIDE; index++) diagonal[index * (SIDE + 1)] = largest * (index + 1) / SIDE;
    cusolverDnHandle_t handle = nullptr;
    cudaStream_t stream = nullptr;
    float *matrix = nullptr, *values = nullptr, *work = nullptr, found = 0;
    int *info = nullptr, words = 0;
    size_t bytes = diagonal.size() * sizeof(float);
    bool has_failed = cusolverDnCreate(&handle) || cudaStreamCreate(&stream) ||
                      cusolverDnSetStream(handle, stream) || cudaMalloc(&matrix, 48 * bytes) ||
                      cudaMalloc(&values, SIDE * sizeof(float)) || cudaMalloc(&info, sizeof(int)) ||
                      cusolverDnSgesvd_bufferSize(handle, SIDE, SIDE, &words) ||
                      cudaMalloc(&work, words * sizeof(float) + 48 * bytes) ||
                      cudaMemcpyAsync(matrix, diagonal.data(), bytes, cudaMemcpyHostToDevice, stream) ||
                      cusolverDnSgesvd(handle, 'N', 'N', SIDE, SIDE, matrix, SIDE, values, nullptr, SIDE,
                                       nullptr, SIDE, work, words, nullptr, info) ||
                      cudaMemcpyAsync(&found, values, sizeof found, cudaMemcpyDeviceToHost, stream) ||
                      cudaStreamSynchronize(stream);
    for (void *each : std::initializer_list<void *>{matrix, values, work, info}) cudaFree(each);
    if (handle) cusolverDnDestroy(handle);
    if (stream) cudaStreamDestroy(stream);
    return !has_failed && std::fabs(found - largest) < 1e-3 * largest;
}

int main() {
    std::atomic<int> right{0};
    std::vector<std::thread> threads;
    for (int number = 1; number <= THREADS; number++)
        threads.emplace_back([&right, number] { right += decompose(number); });
    for (auto &thread : threads) thread.join();
    printf("result %d\n", right.load());
}
