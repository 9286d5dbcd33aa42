// Answers each line on stdin with the seconds that launching an empty kernel takes.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>

constexpr int kBurst = 500; // fits in the driver's queue, so that a launch never waits for the GPU

__global__ void nothing() {}

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
    std::exit(1);
}

static double time_launch() {
    const auto started = std::chrono::steady_clock::now();
    for (int i = 0; i < kBurst; i++) nothing<<<1, 1>>>();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
    check(cudaGetLastError());
    check(cudaDeviceSynchronize());
    return elapsed.count() / kBurst;
}

int main() {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    time_launch();
    std::printf("ready %d\n", getpid());

    char request[64];
    while (std::fgets(request, sizeof request, stdin)) {
        time_launch(); // another process has just had the core's caches and the GPU
        std::array<double, 7> seconds;
        std::generate(seconds.begin(), seconds.end(), time_launch);
        std::sort(seconds.begin(), seconds.end());
        std::printf("launch %.6e\n", seconds[seconds.size() / 2]);
    }
}
