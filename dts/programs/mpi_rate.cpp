// mpirun -n 2 mpi-rate BYTES COUNT: prints how many messages a second rank 0 sends to rank 1.
// MPI's default error handler ends the job if a call fails.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr int kWindow = 64;

// As in the OSU benchmarks, the messages of a window share one buffer.
void transfer_window(int rank, std::vector<char>& buffer) {
    std::array<MPI_Request, kWindow> requests{};
    const int size = static_cast<int>(buffer.size());
    for (MPI_Request& request : requests) {
        if (rank == 0)
            MPI_Isend(buffer.data(), size, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &request);
        else
            MPI_Irecv(buffer.data(), size, MPI_CHAR, 0, 0, MPI_COMM_WORLD, &request);
    }
    MPI_Waitall(kWindow, requests.data(), MPI_STATUSES_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 3 || ranks != 2) {
        std::fputs("usage: mpirun -n 2 mpi-rate BYTES COUNT\n", stderr);
        return MPI_Abort(MPI_COMM_WORLD, 2);
    }
    std::vector<char> buffer(std::strtoul(argv[1], nullptr, 10), 1);
    const unsigned long windows = std::strtoul(argv[2], nullptr, 10) / kWindow + 1;
    transfer_window(rank, buffer);  // sets up the connection
    const double start = MPI_Wtime();
    for (unsigned long i = 0; i < windows; ++i) transfer_window(rank, buffer);
    if (rank == 0) std::printf("%f\n", double(windows * kWindow) / (MPI_Wtime() - start));
    return MPI_Finalize();
}
