// A client and a server, in C.
#include <fenceline/c.h>
#include <stdio.h>

static void echo(void* context, fl_rpc_request* request) {
  size_t bytes = 0;
  const void* data = fl_rpc_request_data(request, &bytes);
  (void)context;
  fl_rpc_reply(request, data, bytes, NULL);
}

int main(void) {
  fl_engine* engine = NULL;
  fl_rpc_server* server = NULL;
  fl_rpc_client* client = NULL;
  const char* address = NULL;
  const fl_rpc_call call = {.request = "hello, world", .request_bytes = 12};
  fl_rpc_response response = {0};
  fl_error error;

  const int failed = fl_engine_open("tcp", NULL, &engine, &error) ||
                     fl_engine_listen(engine, "127.0.0.1:0", &address, &error) ||
                     fl_rpc_server_start(engine, NULL, echo, NULL, &server, &error) ||
                     fl_rpc_client_connect(engine, &address, 1, NULL, &client, &error) ||
                     fl_rpc_invoke(client, &call, &response, &error);
  if (failed) {
    fprintf(stderr, "%s\n", error.message);
  } else {
    printf("%.*s\n", (int)response.bytes, (const char*)response.data);
  }

  fl_rpc_response_free(&response);
  fl_rpc_client_destroy(client);
  fl_rpc_server_destroy(server);
  fl_engine_destroy(engine);
  return failed;
}
