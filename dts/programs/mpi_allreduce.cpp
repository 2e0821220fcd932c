// mpirun -n RANKS mpi-allreduce: reduces arrays from one word to 4 MiB, and checks every element.
// MPI's default error handler ends the job if a call fails.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

uint64_t term(uint64_t rank, uint64_t index) { return (rank + 1) * index * 0x9e3779b97f4a7c15 + 1; }

bool results_are_right(int rank, int ranks, int count) {
    std::vector<uint64_t> terms(count);
    std::vector<uint64_t> results(count);
    for (int index = 0; index < count; ++index) terms[index] = term(rank, count + index);
    MPI_Allreduce(terms.data(), results.data(), count, MPI_INT64_T, MPI_BXOR, MPI_COMM_WORLD);
    for (int index = 0; index < count; ++index) {
        for (int each = 0; each < ranks; ++each) results[index] ^= term(each, count + index);
        if (results[index] != 0) return false;
    }
    return true;
}

}  // namespace

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int count = 1; count <= 1 << 19; count *= 2) {
        if (results_are_right(rank, ranks, count)) continue;
        std::fprintf(stderr, "rank %d: the result of %d words is wrong\n", rank, count);
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    std::printf("rank %d of %d: every result is right\n", rank, ranks);
    return MPI_Finalize();
}
