// mpirun -n RANKS mpi-buffers: passes large messages round a ring, each in newly allocated buffers,
// and checks every byte. A registration cache that misses a free sends stale bytes, or fails.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

std::vector<uint64_t> message(uint64_t sender, uint64_t round, int words) {
    std::vector<uint64_t> result(words);
    uint64_t value = round << 8 | sender;
    for (uint64_t& word : result) word = value = value * 0x5851f42d4c957f2d + 1;
    return result;
}

bool arrives_intact(int rank, int ranks, int round, int words) {
    const int previous = (rank + ranks - 1) % ranks;
    const std::vector<uint64_t> sent = message(rank, round, words);
    std::vector<uint64_t> received(words);
    MPI_Sendrecv(sent.data(), words, MPI_UINT64_T, (rank + 1) % ranks, 0, received.data(), words,
                 MPI_UINT64_T, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return received == message(previous, round, words);
}

}  // namespace

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int round = 0;
    // glibc maps a block of a new size, then takes that size from its heap, and always maps one
    // of over 32 MiB.
    for (const int kibibytes : {300, 1024, 4096, 33 * 1024, 2048, 200}) {
        for (int repeat = 0; repeat < 3; ++repeat) {
            if (arrives_intact(rank, ranks, ++round, kibibytes * 128)) continue;
            std::fprintf(stderr, "rank %d: message %d is wrong\n", rank, round);
            return MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    std::printf("rank %d of %d: every result is right\n", rank, ranks);
    return MPI_Finalize();
}
