/* Passes a token round the ranks, each adding one, and sums their numbers: N ranks give
 * "token N sum N(N-1)/2". With an argument, rank 0 then makes that file and all sleep for ever. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int rank, size, sum, token = 1;
    char host[256] = "";

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    gethostname(host, sizeof host - 1);
    printf("rank %d of %d on %s\n", rank, size, host);
    fflush(stdout);

    if (rank > 0) {
        MPI_Recv(&token, 1, MPI_INT, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        token++;
    }
    if (size > 1)
        MPI_Send(&token, 1, MPI_INT, (rank + 1) % size, 0, MPI_COMM_WORLD);
    if (size > 1 && rank == 0)
        MPI_Recv(&token, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("token %d sum %d\n", token, sum);
        fflush(stdout);
    }

    if (argc > 1) {
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) {
            FILE *met = fopen(argv[1], "w");
            if (!met) {
                perror(argv[1]);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
            fclose(met);
        }
        for (;;)
            pause();
    }
    MPI_Finalize();
    return 0;
}
