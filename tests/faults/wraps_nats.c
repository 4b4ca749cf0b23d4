/* The calls of libnats. */
#include "wrap.h"

#ifdef MR_HAS_NATS

#include <nats/status.h>

/* clang-format off */
WRAP_CALL(natsOptions_Create, int, (void *a), (a), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsStatistics_Create, int, (void *a), (a), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsInbox_Create, int, (void *a), (a), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsConnection_Connect, int, (void *a, void *b), (a, b), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsConnection_JetStream, int, (void *a, void *b, void *c), (a, b, c), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsConnection_SubscribeSync, int, (void *a, void *b, void *c), (a, b, c), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsMsg_Create, int, (void *a, void *b, void *c, void *d, int e), (a, b, c, d, e), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(natsMsgHeader_Set, int, (void *a, void *b, void *c), (a, b, c), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(js_StreamNames, int, (void *a, void *b, void *c, void *d), (a, b, c, d), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(js_GetStreamInfo, int, (void *a, void *b, void *c, void *d, void *e), (a, b, c, d, e), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(js_GetConsumerInfo, int, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f), NATS_NO_MEMORY, ENOMEM)
WRAP_CALL(js_AddConsumer, int, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f), NATS_NO_MEMORY, ENOMEM)
/* clang-format on */

#endif
