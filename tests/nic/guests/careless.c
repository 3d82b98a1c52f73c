// Uses the files, the connection manager, a region, a thread and a child. An argument names a bug
// for it to have.
#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void* Nothing(void* nothing) { return nothing; }

int main(int count, char** words) {
  const char* bug = count > 1 ? words[1] : "";
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct rdma_cm_id* id = NULL;
  if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) != 0 ||
      rdma_resolve_addr(id, NULL, (struct sockaddr*)&address, 1000) != 0) {
    return 1;
  }
  FILE* state = fopen("/sys/class/infiniband/vroce0/ports/1/state", "re");
  if (state == NULL) return 1;
  char* line = calloc(1, strcmp(bug, "overflow") == 0 ? 4 : 100);
  if (fgets(line, 100, state) != NULL) fputs(line, stdout);
  fclose(state);
  struct ibv_mr* region = ibv_reg_mr(id->pd, line, 100, 0);
  pthread_t thread;
  int status = 1;
  if (pthread_create(&thread, NULL, Nothing, NULL) != 0 || pthread_join(thread, NULL) != 0)
    return 1;
  fflush(stdout);
  if (fork() == 0) {
    free(ibv_dereg_mr(region) == 0 ? line : NULL);
    return 0;
  }
  if (wait(&status) < 0 || status != 0) return 1;
  const int frees_early = strcmp(bug, "free") == 0;
  if (frees_early) free(line);
  ibv_dereg_mr(region);
  if (!frees_early) free(line);
  return rdma_destroy_id(id);
}
