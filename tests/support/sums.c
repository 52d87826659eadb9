/* Sums the ranks' numbers, and has each rank say what it knows of itself. The argument may be:
 *   wait     make the file `reached`, wait for the file `open`, and sum again
 *   abort    rank 1, or a lone rank, calls MPI_Abort with 7, while the others wait for it
 *   crash    that rank exits with 5, while the others wait for it
 *   read     rank 0 counts the bytes of its input, once the file `open` is there */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    const char *task = argc > 1 ? argv[1] : "";
    int rank, size, sum, neighbours, found, *application;
    char host[256] = "";
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &application, &found);
    gethostname(host, sizeof host - 1);

    if (rank == (size > 1) && !strcmp(task, "abort"))
        MPI_Abort(MPI_COMM_WORLD, 7);
    if (rank == (size > 1) && !strcmp(task, "crash"))
        _exit(5);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(task, "wait") || !strcmp(task, "read")) {
        fclose(fopen("reached", "w"));
        while (access("open", F_OK))
            usleep(20000);
    }
    if (rank == 0 && !strcmp(task, "read")) {
        long count = 0;
        while (getchar() != EOF)
            count++;
        printf("read %ld\n", count);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d procid %s of %d on %s with %d, program %d, sum %d\n", rank,
           getenv("SLURM_PROCID"), size, host, neighbours, found ? *application : -1, sum);
    MPI_Finalize();
    return 0;
}
