/* The list of servers. */
#include <runtime/endpoint/kinds.h>

extern const struct mr_kind mr_router_server, mr_shm_server;

const struct mr_kind *const mr_server_kinds[] = {&mr_router_server, &mr_shm_server, NULL};
