// Fenceline for C, and for languages that call C: slot RPC, batch transfer and token access.
// Each function stands for the one of the same name in the C++ headers, which have the contracts.
//
// Errors. A function that can fail returns a code, and no exception leaves it. If its `error` is
// not NULL it also gets the message, and for a call, a batch or a token request the outcome.
// Nothing is kept for each thread, so a goroutine may move.
//
// Handles. Each is made through an out parameter, which is NULL after a failure, and is freed once,
// in any order, by its fl_*_destroy. That takes NULL, and waits as the C++ destructor does. A
// handle may be used from any thread, but not while it is being destroyed.
//
// Options. Zero or NULL means the default, as does a NULL pointer to them. Text ends with a zero
// byte, and is copied.
//
// Growth. Later releases add fields to the end of each struct that has a `size`. So start from
// zeros, as any initialiser does, and set `size` to the size of the struct. The library then gives
// the fields that your struct lacks their defaults, and returns FL_UNSUPPORTED if you set one that
// it lacks. In a call, a batch or a token request, a `size` of zero means the fields up to `size`.
// The other structs never change.
//
// Callbacks run on the thread that drives the engine. What they are given is valid until they
// return. They may run before the call that started the work has returned, so keep its `id` and
// `error` where they neither read nor free them. One that is NULL is refused, unless it is an
// option or its comment allows that.
#ifndef FENCELINE_C_H
#define FENCELINE_C_H

#include <fenceline/version.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fl_code {
  FL_OK = 0,
  FL_INVALID_ARGUMENT = 1,
  FL_UNSUPPORTED = 2,
  FL_UNAVAILABLE = 3,
  FL_BUSY = 4,
  FL_TIMEOUT = 5,
  FL_CANCELLED = 6,
  FL_REFUSED = 7,
  FL_INTERRUPTED = 8,
  FL_HANDLER_FAILED = 9,
  FL_CLOSED = 10,
  FL_STALE = 11
} fl_code;

// What became of an operation, or of a part of one, at its peer.
typedef enum fl_fate {
  FL_DONE = 0,         // The peer has finished with it: with success, or with an error of its own.
  FL_NOT_STARTED = 1,  // It had no effect, and never will. A retry is safe.
  FL_FATE_UNKNOWN = 2  // Any part of it may have taken effect, or may still.
} fl_fate;

typedef struct fl_error {
  fl_code code;
  char message[2040];
  // Of the call, batch or token request that this answers, in a callback or from a function that
  // blocks. One that was refused is not started.
  fl_fate outcome;
} fl_error;

// Of the library that is loaded.
const char* fl_version(void);

// ---- Engines and memory ----

typedef struct fl_engine fl_engine;
typedef struct fl_memory fl_memory;

typedef enum fl_log_level {
  FL_LOG_ERROR = 1,
  FL_LOG_WARNING,
  FL_LOG_INFO,
  FL_LOG_DEBUG
} fl_log_level;

typedef enum fl_event_kind {
  FL_PEER_CONNECTED = 0,
  FL_PEER_LOST = 1,
  FL_PEER_BACK = 2,
  FL_PEER_REFUSED = 3,
  FL_SUPERSEDED = 4,
  FL_LANE_BROKEN = 5,
  FL_LANE_FENCED = 6,
  FL_LANE_REBUILT = 7
} fl_event_kind;

typedef struct fl_event {
  fl_event_kind kind;
  const char* peer;
  uint64_t incarnation;
  uint64_t generation;
  const char* detail;
} fl_event;

typedef struct fl_engine_options {
  size_t size;
  const char* deployment;
  uint64_t epoch;
  const void* secret;
  size_t secret_bytes;
  bool allow_unauthenticated;
  // Otherwise the engine has a thread that drives it. See fl_engine_poll().
  bool own_loop;
  int64_t peer_timeout_ns;
  const char* faults;
  fl_log_level log_level;
  void (*on_log)(void* context, fl_log_level level, const char* line);
  void* context;  // For both callbacks.
  void (*on_event)(void* context, const fl_event* event);
  int64_t linger_ns;  // Zero means 10 s, so give 1 not to wait.
  bool fail_fast;
  char reserved[3];
  uint32_t max_peer_metrics;
} fl_engine_options;

typedef enum fl_peer_state {
  FL_STATE_UNKNOWN = 0,
  FL_STATE_CONNECTING = 1,
  FL_STATE_UP = 2,
  FL_STATE_BUSY = 3,
  FL_STATE_DOWN = 4,
  FL_STATE_REFUSED = 5
} fl_peer_state;

typedef struct fl_peer_status {
  fl_peer_state state;
  uint64_t incarnation;
  char detail[2032];
} fl_peer_status;

fl_code fl_engine_open(const char* device, const fl_engine_options* options, fl_engine** engine,
                       fl_error* error);
void fl_engine_destroy(fl_engine* engine);
// `bound` may be NULL. Its text lasts as long as the engine.
fl_code fl_engine_listen(fl_engine* engine, const char* address, const char** bound,
                         fl_error* error);
fl_code fl_engine_peer(fl_engine* engine, const char* address, fl_peer_status* status,
                       fl_error* error);
fl_code fl_engine_advance_epoch(fl_engine* engine, uint64_t epoch, fl_error* error);
// For your own loop: poll, arm, and wait for the descriptor, for at most the nanoseconds that
// arming returned.
size_t fl_engine_poll(fl_engine* engine);
int64_t fl_engine_arm(fl_engine* engine);
fl_code fl_engine_descriptor(fl_engine* engine, int* descriptor, fl_error* error);
// In Prometheus's format. Free the text with fl_free().
fl_code fl_engine_metrics(fl_engine* engine, char** text, fl_error* error);
// Its peers, lanes and leases, and what its oldest operation waits for, as the JSON of
// <fenceline/state.h>. Free the text with fl_free().
fl_code fl_engine_state(fl_engine* engine, char** json, fl_error* error);
void fl_free(void* allocated);

typedef struct fl_memory_options {
  size_t size;
  bool read_only;
  bool has_gpu;
  bool has_dmabuf;
  int gpu;
  int dmabuf;
  uint64_t dmabuf_offset;
} fl_memory_options;

// The bytes must stay where they are until the handle is destroyed. In Go, get them from C or mmap.
fl_code fl_memory_register(fl_engine* engine, void* data, size_t bytes,
                           const fl_memory_options* options, fl_memory** memory, fl_error* error);

typedef struct fl_region {
  void* data;
  size_t bytes;
  const fl_memory_options* options;  // May be NULL.
} fl_region;

// One handle for them all, which only batch transfer takes.
fl_code fl_memory_register_regions(fl_engine* engine, const fl_region* regions, size_t count,
                                   fl_memory** memory, fl_error* error);
// The CUDA device that holds that region, or -1.
int fl_memory_gpu(const fl_memory* memory, size_t region);
void fl_memory_destroy(fl_memory* memory);

// ---- Slot RPC ----

typedef struct fl_rpc_client fl_rpc_client;
typedef struct fl_rpc_server fl_rpc_server;
typedef struct fl_rpc_request fl_rpc_request;

// A call's words for the values of fl_fate.
typedef enum fl_outcome { FL_RAN = 0, FL_NOT_RUN = 1, FL_UNKNOWN = 2 } fl_outcome;

typedef struct fl_rpc_client_options {
  size_t size;
  const char* service;
  uint32_t lanes;
  uint32_t slots_per_lane;
  size_t request_bytes;
  size_t response_bytes;
  uint32_t max_queued_calls;
  uint32_t reserved;  // Never read.
} fl_rpc_client_options;

typedef struct fl_rpc_call {
  uint32_t shard;
  uint32_t method;
  const void* request;
  size_t request_bytes;
  int64_t timeout_ns;       // Zero means 5 s.
  const fl_memory* memory;  // If it holds the request, that is lent and not copied.
  size_t size;
} fl_rpc_call;

typedef struct fl_rpc_response {
  fl_outcome outcome;
  const void* data;
  size_t bytes;
} fl_rpc_response;

fl_code fl_rpc_client_connect(fl_engine* engine, const char* const* shards, size_t shard_count,
                              const fl_rpc_client_options* options, fl_rpc_client** client,
                              fl_error* error);
void fl_rpc_client_destroy(fl_rpc_client* client);
// Blocks. `response` is always filled in; free it with fl_rpc_response_free().
fl_code fl_rpc_invoke(fl_rpc_client* client, const fl_rpc_call* call, fl_rpc_response* response,
                      fl_error* error);
void fl_rpc_response_free(fl_rpc_response* response);
// After success each callback runs exactly once, `on_released` last. It and `id` may be NULL.
fl_code fl_rpc_start(fl_rpc_client* client, const fl_rpc_call* call,
                     void (*on_response)(void* context, const fl_error* status,
                                         const fl_rpc_response* response),
                     void (*on_released)(void* context), void* context, uint64_t* id,
                     fl_error* error);
bool fl_rpc_cancel(fl_rpc_client* client, uint64_t id);

typedef struct fl_rpc_server_options {
  size_t size;
  const char* service;
  uint32_t shard;
  uint32_t shards;
} fl_rpc_server_options;

// The handler owns the request, and answers it at once or later, from any thread.
fl_code fl_rpc_server_start(fl_engine* engine, const fl_rpc_server_options* options,
                            void (*handler)(void* context, fl_rpc_request* request), void* context,
                            fl_rpc_server** server, fl_error* error);
// Blocks. With a timeout of zero it only starts that, and asks.
fl_code fl_rpc_server_drain(fl_rpc_server* server, int64_t timeout_ns, fl_error* error);
void fl_rpc_server_destroy(fl_rpc_server* server);
uint32_t fl_rpc_request_method(const fl_rpc_request* request);
const void* fl_rpc_request_data(const fl_rpc_request* request, size_t* bytes);
// Each frees the request, whatever it returns.
fl_code fl_rpc_reply(fl_rpc_request* request, const void* data, size_t bytes, fl_error* error);
fl_code fl_rpc_fail(fl_rpc_request* request, const char* message, fl_error* error);

// ---- Batch transfer ----

typedef struct fl_transfer_agent fl_transfer_agent;
typedef struct fl_exposure fl_exposure;
typedef struct fl_segment fl_segment;

typedef enum fl_op { FL_WRITE = 0, FL_READ = 1 } fl_op;
typedef enum fl_access {
  FL_ACCESS_READ = 1,
  FL_ACCESS_WRITE = 2,
  FL_ACCESS_READ_WRITE = 3
} fl_access;

typedef struct fl_transfer_options {
  size_t size;
  const char* service;
  size_t slice_bytes;
  size_t max_links;
  size_t max_batches;
  void (*on_notification)(void* context, const char* exposure, const void* payload, size_t bytes);
  void* context;
} fl_transfer_options;

typedef struct fl_block {
  uint64_t local;
  uint64_t remote;
  uint64_t bytes;
} fl_block;

typedef struct fl_region_pair {
  uint32_t local;
  uint32_t remote;
  const fl_block* blocks;  // NULL for the batch's.
  size_t block_count;
} fl_region_pair;

typedef struct fl_batch {
  fl_op op;
  const fl_memory* memory;
  const fl_segment* segment;
  const fl_block* blocks;
  size_t block_count;
  int64_t timeout_ns;  // Zero means 10 s.
  const void* notify;  // NULL for no notification.
  size_t notify_bytes;
  size_t size;                    // Set it, or the fields that follow are not read.
  const fl_region_pair* regions;  // NULL for every region.
  size_t region_count;
  bool more;
  char reserved[7];
} fl_batch;

typedef struct fl_report {
  const uint8_t* blocks;  // An fl_fate for each.
  size_t block_count;
  fl_fate notification;
  bool peer_is_quiet;
} fl_report;

fl_code fl_transfer_agent_start(fl_engine* engine, const fl_transfer_options* options,
                                fl_transfer_agent** agent, fl_error* error);
void fl_transfer_agent_destroy(fl_transfer_agent* agent);
fl_code fl_transfer_expose(fl_transfer_agent* agent, const char* name, const fl_memory* memory,
                           fl_access access, fl_exposure** exposure, fl_error* error);
fl_code fl_transfer_lend(fl_transfer_agent* agent, const fl_memory* memory, size_t page_bytes,
                         const uint32_t* pages, size_t page_count, fl_access access,
                         fl_exposure** exposure, fl_error* error);
// It lasts as long as the handle.
const char* fl_exposure_name(const fl_exposure* exposure);
fl_code fl_exposure_take_back(fl_exposure* exposure, void (*on_safe)(void* context), void* context,
                              fl_error* error);
// Returns once the memory is safe to reuse.
void fl_exposure_destroy(fl_exposure* exposure);

fl_code fl_segment_open(fl_transfer_agent* agent, const char* address, const char* name,
                        fl_segment** segment, fl_error* error);
void fl_segment_destroy(fl_segment* segment);
// Blocks. A `report` that is not NULL is always filled in; free it with fl_report_free().
fl_code fl_transfer_run(fl_transfer_agent* agent, const fl_batch* batch, fl_report* report,
                        fl_error* error);
void fl_report_free(fl_report* report);
// After success `on_done` runs exactly once, and last. `on_failure` and `id` may be NULL.
fl_code fl_transfer_submit(fl_transfer_agent* agent, const fl_batch* batch,
                           void (*on_done)(void* context, const fl_error* status,
                                           const fl_report* report),
                           void (*on_failure)(void* context, const fl_error* status), void* context,
                           uint64_t* id, fl_error* error);
bool fl_transfer_cancel(fl_transfer_agent* agent, uint64_t id);

// ---- Token access ----

typedef struct fl_token_agent fl_token_agent;
typedef struct fl_token fl_token;

typedef struct fl_token_options {
  size_t size;
  uint64_t dc_key;
  const char* address;
} fl_token_options;

typedef struct fl_token_request {
  fl_op op;
  const char* token;
  const fl_memory* memory;
  uint64_t local;
  uint64_t remote;
  uint64_t bytes;
  int64_t timeout_ns;  // Zero means 10 s.
  size_t size;
} fl_token_request;

fl_code fl_token_agent_start(fl_engine* engine, const fl_token_options* options,
                             fl_token_agent** agent, fl_error* error);
void fl_token_agent_destroy(fl_token_agent* agent);
// For exactly `bytes` from `offset` on. Zero means none.
fl_code fl_token_issue(fl_token_agent* agent, const fl_memory* memory, fl_access access,
                       uint64_t offset, uint64_t bytes, fl_token** token, fl_error* error);
// It lasts as long as the handle.
const char* fl_token_text(const fl_token* token);
fl_code fl_token_revoke(fl_token* token, void (*on_safe)(void* context), void* context,
                        fl_error* error);
// Returns once the memory is safe to reuse.
void fl_token_destroy(fl_token* token);
// How many bytes a request can reach through the text.
fl_code fl_token_size(const char* text, uint64_t* bytes, fl_error* error);
fl_code fl_token_run(fl_token_agent* agent, const fl_token_request* request, fl_error* error);
// After success `on_done` runs exactly once, and last. `on_failure` may be NULL.
fl_code fl_token_submit(fl_token_agent* agent, const fl_token_request* request,
                        void (*on_done)(void* context, const fl_error* status),
                        void (*on_failure)(void* context, const fl_error* status), void* context,
                        fl_error* error);

#ifdef __cplusplus
}
#endif

#endif
