// An MPI job that checks every word: all to all in growing sizes, from buffers that are freed each
// time, and then one-sided unless there is an argument.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int Exchange(int rank, int ranks, int words) {
  int* sent = calloc(2 * (size_t)words * ranks, sizeof(int));
  int* got = sent + (size_t)words * ranks;
  int wrong = 0;
  for (int i = 0; i < words * ranks; ++i) sent[i] = rank * 7 + i;
  MPI_Alltoall(sent, words, MPI_INT, got, words, MPI_INT, MPI_COMM_WORLD);
  for (int i = 0; i < words * ranks; ++i)
    wrong += got[i] != i / words * 7 + rank * words + i % words;
  free(sent);
  return wrong;
}

static int Put(int rank, int ranks) {
  int* own = NULL;
  MPI_Win window;
  int wrong = 0;
  MPI_Win_allocate((MPI_Aint)sizeof(int) * ranks, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD,
                   (void*)&own, &window);
  MPI_Win_fence(0, window);
  for (int peer = 0; peer < ranks; ++peer)
    MPI_Put(&rank, 1, MPI_INT, peer, rank, 1, MPI_INT, window);
  MPI_Win_fence(0, window);
  for (int peer = 0; peer < ranks; ++peer) wrong += own[peer] != peer;
  MPI_Win_free(&window);
  return wrong;
}

int main(int count, char** words) {
  int rank = 0;
  int ranks = 0;
  int wrong = 0;
  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int size = 1; size <= 1 << 18; size *= 8) wrong += Exchange(rank, ranks, size);
  if (count == 1) wrong += Put(rank, ranks);
  printf("rank %d of %d: %d wrong\n", rank, ranks, wrong);
  MPI_Finalize();
  return wrong != 0;
}
