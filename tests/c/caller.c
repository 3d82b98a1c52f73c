// Uses every struct of c.h that can grow. Each ends where its page does, so the library crashes if
// it reads more than this caller has.
#define _DEFAULT_SOURCE
#if defined(SHORTER)
#include "tests/c/shorter.h"
#elif defined(LONGER)
#include "tests/c/longer.h"
#else
#include "tests/c/same.h"
#endif

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static fl_error error;

static void expect(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "failed: %s\nthe last error: %s\n", what, error.message);
  _exit(1);
}
#define EXPECT(condition) expect(condition, #condition)

static void* zeros_at_end_of_page(size_t bytes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  return pages + page - bytes;
}
#define DECLARE(type, name)                        \
  type* name = zeros_at_end_of_page(sizeof(type)); \
  (name)->size = sizeof(type)

// A field that the library does not know is refused if it is set, and otherwise does no harm.
#ifdef LONGER
#define WORKS(given, call)          \
  (given)->added = 1;               \
  EXPECT((call) == FL_UNSUPPORTED); \
  (given)->added = 0;               \
  EXPECT((call) == FL_OK)
#else
#define WORKS(given, call) EXPECT((call) == FL_OK)
#endif

static const int64_t kLong = INT64_C(60000000000);
static char bytes[] = "abc...___";
static fl_engine* engine;
static fl_memory* memory;
static const char* address;

static void open_engine(void) {
  DECLARE(fl_engine_options, options);
  DECLARE(fl_memory_options, of_memory);
#ifdef SHORTER
  EXPECT(sizeof *options == offsetof(fl_engine_options, context) + sizeof options->context);
#endif
  options->epoch = 2;
  WORKS(options, fl_engine_open("tcp", options, &engine, &error));
  EXPECT(fl_engine_advance_epoch(engine, 1, &error) == FL_INVALID_ARGUMENT);
  EXPECT(fl_engine_listen(engine, "127.0.0.1:0", &address, &error) == FL_OK);
  WORKS(of_memory, fl_memory_register(engine, bytes, sizeof bytes, of_memory, &memory, &error));
}

static void echo(void* context, fl_rpc_request* request) {
  size_t size = 0;
  const void* data = fl_rpc_request_data(request, &size);
  (void)context;
  fl_rpc_reply(request, data, size, NULL);
}

static void call_a_server(void) {
  fl_rpc_server* server = NULL;
  fl_rpc_client* client = NULL;
  fl_rpc_response response;
  const fl_rpc_call unsized = {.request = "as in 0.1.0", .request_bytes = 11, .timeout_ns = kLong};
  DECLARE(fl_rpc_server_options, serving);
  DECLARE(fl_rpc_client_options, calling);
  DECLARE(fl_rpc_call, call);
  serving->service = calling->service = "echo";
  WORKS(serving, fl_rpc_server_start(engine, serving, echo, NULL, &server, &error));
  WORKS(calling, fl_rpc_client_connect(engine, &address, 1, calling, &client, &error));
  call->request = "hello";
  call->request_bytes = 5;
  call->timeout_ns = kLong;
  WORKS(call, fl_rpc_invoke(client, call, &response, &error));
  EXPECT(strcmp(response.data, "hello") == 0);
  fl_rpc_response_free(&response);
  EXPECT(fl_rpc_invoke(client, &unsized, &response, &error) == FL_OK && response.bytes == 11);
  fl_rpc_response_free(&response);
  fl_rpc_client_destroy(client);
  fl_rpc_server_destroy(server);
}

static void write_a_batch(void) {
  fl_transfer_agent* agent = NULL;
  fl_exposure* exposure = NULL;
  fl_segment* segment = NULL;
  const fl_block block = {.local = 0, .remote = 3, .bytes = 3};
  DECLARE(fl_transfer_options, options);
  DECLARE(fl_batch, batch);
  WORKS(options, fl_transfer_agent_start(engine, options, &agent, &error));
  EXPECT(fl_transfer_expose(agent, "all", memory, FL_ACCESS_WRITE, &exposure, &error) == FL_OK);
  EXPECT(fl_segment_open(agent, address, "all", &segment, &error) == FL_OK);
  batch->memory = memory;
  batch->segment = segment;
  batch->blocks = &block;
  batch->block_count = 1;
  batch->timeout_ns = kLong;
  WORKS(batch, fl_transfer_run(agent, batch, NULL, &error));
  fl_segment_destroy(segment);
  fl_exposure_destroy(exposure);
  fl_transfer_agent_destroy(agent);
  EXPECT(strcmp(bytes, "abcabc___") == 0);
}

static void read_by_token(void) {
  fl_token_agent* agent = NULL;
  fl_token* token = NULL;
  DECLARE(fl_token_options, options);
  DECLARE(fl_token_request, request);
  WORKS(options, fl_token_agent_start(engine, options, &agent, &error));
  EXPECT(fl_token_issue(agent, memory, FL_ACCESS_READ, 0, 3, &token, &error) == FL_OK);
  request->op = FL_READ;
  request->token = fl_token_text(token);
  request->memory = memory;
  request->local = 6;
  request->bytes = 3;
  request->timeout_ns = kLong;
  WORKS(request, fl_token_run(agent, request, &error));
  fl_token_destroy(token);
  fl_token_agent_destroy(agent);
  EXPECT(strcmp(bytes, "abcabcabc") == 0);
}

int main(void) {
  open_engine();
  call_a_server();
  write_a_batch();
  read_by_token();
  fl_memory_destroy(memory);
  fl_engine_destroy(engine);
  return 0;
}
