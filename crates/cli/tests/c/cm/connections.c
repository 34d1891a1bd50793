/* Making, refusing and ending connections. */
#include <dirent.h>
#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

#include "cm.h"

enum { REJECT_NO_SERVICE = 8, REJECT_CONSUMER = 28, RECONNECTS = 3000, CROWD = 40 };

/* Listens on the first address and tells the peer the port. */
static struct rdma_cm_id *serve(struct peer peer, int backlog) {
    struct rdma_cm_id *listener = listening(new_channel(), RDMA_PS_TCP, addresses[0], backlog);

    tell(peer, port_of(listener));
    return listener;
}

static struct ibv_qp_attr attributes(struct ibv_qp *qp) {
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;

    OK(ibv_query_qp(qp, &attr,
                    IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC,
                    &init));
    return attr;
}

static void terms_client(struct peer peer) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_id *id = routed(channel, RDMA_PS_TCP, addresses[0], hear(peer));
    char data[56] = "question";
    struct rdma_conn_param param = {data,
                                    sizeof data,
                                    .responder_resources = 2,
                                    .initiator_depth = 3,
                                    .retry_count = 5,
                                    .rnr_retry_count = 6};
    uint8_t timeout = 19;

    EQUAL(id->route.num_paths, 1);
    tell(peer, port_of(id));
    equip(id);
    OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    OK(rdma_connect(id, &param));
    struct event reply = NEXT(channel, ESTABLISHED);
    EQUAL(reply.cm.param.conn.private_data_len, 196);
    OK(strcmp(reply.data, "answer"));
    struct ibv_qp_attr attr = attributes(id->qp);
    CHECK(attr.qp_state == IBV_QPS_RTS && attr.timeout == 19 && attr.retry_cnt == 5 &&
          attr.rnr_retry == 4);
    CHECK(attr.max_rd_atomic == 2 && attr.max_dest_rd_atomic == 1);

    send_number(id, 41, NULL);
    EQUAL(receive_number(id), 42);
    hear(peer);
    OK(rdma_disconnect(id));
    OK(NEXT(channel, DISCONNECTED).cm.status);
    destroy(id);
}

CASE(terms_and_private_data) {
    struct peer peer = start(terms_client);
    struct rdma_cm_id *listener = serve(peer, 1);
    struct event request = NEXT(listener->channel, CONNECT_REQUEST);
    struct rdma_conn_param *asked = &request.cm.param.conn;
    struct rdma_cm_id *id = request.cm.id;
    char data[196] = "answer";
    struct rdma_conn_param param = {data, 196, .responder_resources = 2, .initiator_depth = 1,
                                    .rnr_retry_count = 4};

    EQUAL(request.cm.listen_id, listener);
    CHECK(asked->private_data_len == 56 && !strcmp(request.data, "question"));
    CHECK(asked->responder_resources == 3 && asked->initiator_depth == 2 &&
          asked->retry_count == 5);
    CHECK(same_host(rdma_get_local_addr(id), addresses[0]) &&
          same_host(rdma_get_peer_addr(id), addresses[0]));
    EQUAL(port_of(id), port_of(listener));
    EQUAL(ntohs(rdma_get_dst_port(id)), hear(peer));
    equip(id);
    OK(rdma_accept(id, &param));
    NEXT(id->channel, ESTABLISHED);
    EQUAL(attributes(id->qp).rnr_retry, 6);

    send_number(id, receive_number(id) + 1, NULL);
    tell(peer, 0);
    NEXT(id->channel, DISCONNECTED);
    OK(rdma_disconnect(id));
    EQUAL(NEXT(id->channel, TIMEWAIT_EXIT).cm.id, id);
    finish(peer);
}

static struct event refused(int port) {
    struct rdma_cm_id *id = routed(new_channel(), RDMA_PS_TCP, addresses[0], port);

    equip(id);
    OK(rdma_connect(id, NULL));
    struct event event = NEXT(id->channel, REJECTED);
    EQUAL(attributes(id->qp).qp_state, IBV_QPS_ERR);
    return event;
}

static void rejected_client(struct peer peer) {
    int port = hear(peer);
    struct event event = refused(port);

    CHECK(event.cm.status == REJECT_CONSUMER && event.cm.param.conn.private_data_len == 148);
    OK(strcmp(event.data, "go away"));
    EQUAL(refused(port).cm.status, REJECT_CONSUMER);
    EQUAL(refused(port).cm.status, REJECT_CONSUMER);
    EQUAL(refused(hear(peer)).cm.status, REJECT_NO_SERVICE);
    EQUAL(refused(port).cm.status, REJECT_NO_SERVICE);
}

CASE(rejections) {
    struct peer peer = start(rejected_client);
    struct rdma_cm_id *listener = serve(peer, 1);
    struct rdma_event_channel *channel = listener->channel;
    struct rdma_cm_id *id = NEXT(channel, CONNECT_REQUEST).cm.id,
                      *deaf = new_id(channel, RDMA_PS_TCP);
    char data[148] = "go away";

    OK(rdma_reject(id, data, 148));
    FAILS(rdma_reject(id, NULL, 0), EINVAL);
    /* Destroying a request rejects it, and so does destroying its listener before it is read. */
    destroy(NEXT(channel, CONNECT_REQUEST).cm.id);
    destroy(id);
    CHECK(readable(channel, -1));
    destroy(listener);
    CHECK(!readable(channel, 0));
    OK(rdma_bind_addr(deaf, address(addresses[0], 0)));
    tell(peer, port_of(deaf));
    finish(peer);
}

static void part(struct peer peer, struct rdma_cm_id *id) {
    tell(peer, 0);
    hear(peer);
    OK(rdma_disconnect(id));
    OK(NEXT(id->channel, DISCONNECTED).cm.status);
    destroy(id);
    tell(peer, 0);
    hear(peer);
}

static void parting_client(struct peer peer) {
    struct rdma_event_channel *channel = new_channel();

    for (int port = hear(peer), round = 0; round < CROWD; round++)
        part(peer, connected(channel, addresses[0], port));
}

CASE(simultaneous_disconnect) {
    struct peer peer = start(parting_client);
    struct rdma_cm_id *listener = serve(peer, 1);

    for (int round = 0; round < CROWD; round++)
        part(peer, accepted(listener->channel));
    finish(peer);
}

static void doomed_server(struct peer peer) {
    struct rdma_cm_id *listener = serve(peer, 1);

    accepted(listener->channel);
    NEXT(listener->channel, CONNECT_REQUEST);
    raise(SIGKILL);
}

CASE(killed_server) {
    struct peer peer = start(doomed_server);
    int port = hear(peer);
    struct rdma_cm_id *id = connected(new_channel(), addresses[0], port);

    EQUAL(refused(port).cm.status, REJECT_CONSUMER);
    NEXT(id->channel, DISCONNECTED);
    EQUAL(waitpid(peer.pid, NULL, 0), peer.pid);
    EQUAL(refused(port).cm.status, REJECT_NO_SERVICE);
    OK(rdma_bind_addr(new_id(id->channel, RDMA_PS_TCP), address(addresses[0], port)));
}

static void idle_client(struct peer peer) {
    connected(new_channel(), addresses[0], hear(peer));
    hear(peer);
}

CASE(killed_client) {
    struct peer peer = start(idle_client);
    struct rdma_cm_id *id = accepted(serve(peer, 1)->channel);

    OK(kill(peer.pid, SIGKILL));
    EQUAL(NEXT(id->channel, DISCONNECTED).cm.id, id);
    OK(rdma_disconnect(id));
    destroy(id);
}

static void crowd_client(struct peer peer) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_id *ids[CROWD];
    int port = hear(peer);

    for (int i = 0; i < CROWD; i++)
        equip(ids[i] = routed(channel, RDMA_PS_TCP, addresses[0], port));
    for (int i = 0; i < CROWD; i++)
        OK(rdma_connect(ids[i], NULL));
    tell(peer, 0);
    for (int i = 0; i < CROWD; i++)
        NEXT(channel, ESTABLISHED);
    hear(peer);
}

CASE(more_clients_than_the_backlog) {
    struct peer peer = start(crowd_client);
    struct rdma_cm_id *listener = serve(peer, 4);
    struct rdma_event_channel *other = new_channel();

    hear(peer);
    for (int i = 0; i < CROWD; i++) {
        struct rdma_cm_id *id = NEXT(listener->channel, CONNECT_REQUEST).cm.id;

        OK(rdma_migrate_id(id, other));
        equip(id);
        OK(rdma_accept(id, NULL));
        EQUAL(NEXT(other, ESTABLISHED).cm.id, id);
    }
    CHECK(!readable(listener->channel, 0));
    tell(peer, 0);
    finish(peer);
}

static int descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;

    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* A third of the way in, every bounded table is full. From then on nothing may grow. */
static void check_for_leaks(int round) {
    static size_t heap;
    static int files;

    if (round == RECONNECTS / 3) {
        heap = mallinfo2().uordblks;
        files = descriptors();
    } else if (round == RECONNECTS - 1) {
        CHECK(mallinfo2().uordblks < heap + (512 << 10));
        CHECK(descriptors() <= files + 2);
    }
}

static void reconnecting_client(struct peer peer) {
    for (int port = hear(peer), round = 0; round < RECONNECTS; round++) {
        struct rdma_event_channel *channel = new_channel();
        struct rdma_cm_id *id = connected(channel, addresses[0], port);

        EQUAL(receive_number(id), round);
        NEXT(channel, DISCONNECTED);
        destroy(id);
        rdma_destroy_event_channel(channel);
        check_for_leaks(round);
    }
}

CASE(reconnects) {
    struct peer peer = start(reconnecting_client);
    struct rdma_cm_id *listener = serve(peer, 1);

    for (int round = 0; round < RECONNECTS; round++) {
        struct rdma_cm_id *id = accepted(listener->channel);

        send_number(id, round, NULL);
        if (round % 2)
            OK(rdma_disconnect(id));
        destroy(id);
        check_for_leaks(round);
    }
    finish(peer);
}

static void move(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state) {
    struct ibv_qp_attr attr = {.qp_state = state};
    int mask;

    OK(rdma_init_qp_attr(id, &attr, &mask));
    OK(ibv_modify_qp(qp, &attr, mask));
}

static void external_client(struct peer peer) {
    struct rdma_event_channel *channel = new_channel();

    for (int port = hear(peer), confirm = 0; confirm < 2; confirm++) {
        struct rdma_cm_id *id = routed(channel, RDMA_PS_TCP, addresses[0], port);

        /* Without its queue pair, the id leaves the transitions and the confirmation to us. */
        equip(id);
        struct ibv_qp *qp = id->qp;
        id->qp = NULL;
        OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = qp->qp_num, .retry_count = 7}));
        NEXT(channel, CONNECT_RESPONSE);
        for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
            move(id, qp, state);
        if (confirm)
            OK(rdma_establish(id));
        id->qp = qp;
        send_number(id, 7, NULL);
        hear(peer);
    }
}

CASE(external_queue_pair_and_notify) {
    struct peer peer = start(external_client);
    struct rdma_event_channel *channel = serve(peer, 1)->channel;
    struct rdma_cm_id *id = NEXT(channel, CONNECT_REQUEST).cm.id;

    equip(id);
    OK(rdma_accept(id, NULL));
    EQUAL(receive_number(id), 7);
    CHECK(!readable(channel, 0));
    OK(rdma_notify(id, IBV_EVENT_COMM_EST));
    NEXT(channel, ESTABLISHED);
    FAILS(rdma_notify(id, IBV_EVENT_COMM_EST), EISCONN);
    tell(peer, 0);
    EQUAL(receive_number(accepted(channel)), 7);
    tell(peer, 0);
    finish(peer);
}

static void synchronous_client(struct peer peer) {
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);

    OK(rdma_resolve_addr(id, NULL, address(addresses[0], hear(peer)), 2000));
    OK(rdma_resolve_route(id, 2000));
    equip(id);
    OK(rdma_connect(id, NULL));
    send_number(id, 5, NULL);
    OK(rdma_disconnect(id));
    destroy(id);
}

CASE(synchronous_ids) {
    struct peer peer = start(synchronous_client);
    struct rdma_cm_id *id, *listener = listening(NULL, RDMA_PS_TCP, addresses[0], 1);

    tell(peer, port_of(listener));
    OK(rdma_get_request(listener, &id));
    equip(id);
    OK(rdma_accept(id, NULL));
    EQUAL(receive_number(id), 5);
    OK(rdma_disconnect(id));
    finish(peer);
}

static struct rdma_cm_id *inherited;

static void forked_client(struct peer peer) {
    /* As with the kernel's devices, the parent's verbs context is of no use here, so no queue pair.
     */
    OK(close(inherited->channel->fd));
    struct rdma_cm_id *id = routed(new_channel(), RDMA_PS_TCP, addresses[0], hear(peer));
    OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 5}));
    NEXT(id->channel, CONNECT_RESPONSE);
    OK(rdma_establish(id));
    hear(peer);
}

CASE(child_connects_to_its_parent) {
    inherited = listening(new_channel(), RDMA_PS_TCP, addresses[0], 1);
    for (int round = 0; round < 2; round++) {
        struct peer peer = start(forked_client);

        tell(peer, port_of(inherited));
        struct rdma_cm_id *id = accepted(inherited->channel);
        tell(peer, 0);
        NEXT(id->channel, DISCONNECTED);
        destroy(id);
        finish(peer);
    }
}

/* One thread, one wildcard listener and two channels serve every address given, whatever its
 * device. */
CASE(each_address_in_one_thread) {
    struct rdma_event_channel *near = new_channel(), *far = new_channel();
    struct rdma_cm_id *listener = listening(far, RDMA_PS_TCP, "::", 1);

    for (char **text = addresses; *text; text++) {
        struct rdma_cm_id *client = routed(near, RDMA_PS_TCP, *text, port_of(listener));

        equip(client);
        OK(rdma_connect(client, NULL));
        CHECK(readable(far, -1));
        struct rdma_cm_id *server = NEXT(far, CONNECT_REQUEST).cm.id;
        CHECK(server->verbs == client->verbs && same_host(rdma_get_local_addr(server), *text));
        equip(server);
        OK(rdma_accept(server, NULL));
        NEXT(near, ESTABLISHED);
        NEXT(far, ESTABLISHED);
        send_number(client, 9, NULL);
        EQUAL(receive_number(server), 9);
        printf("%s on %s\n", *text, ibv_get_device_name(server->verbs->device));
        destroy(client);
        NEXT(far, DISCONNECTED);
        destroy(server);
    }
}

static void sleepy_server(struct peer peer) {
    accepted(serve(peer, 1)->channel);
    hear(peer);
}

CASE(stopped_server) {
    struct peer peer = start(sleepy_server);
    struct rdma_cm_id *id = routed(new_channel(), RDMA_PS_TCP, addresses[0], hear(peer));

    OK(kill(peer.pid, SIGSTOP));
    EQUAL(waitpid(peer.pid, NULL, WUNTRACED), peer.pid);
    equip(id);
    OK(rdma_connect(id, NULL));
    CHECK(!readable(id->channel, 250));
    OK(kill(peer.pid, SIGCONT));
    NEXT(id->channel, ESTABLISHED);
    tell(peer, 0);
    finish(peer);
}

static struct rdma_cm_id *unreliable(int flags, int port) {
    struct sockaddr *where = address(addresses[0], port);
    socklen_t size =
        where->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    struct rdma_addrinfo info = {.ai_flags = flags,
                                 .ai_port_space = RDMA_PS_IB,
                                 .ai_qp_type = IBV_QPT_UC,
                                 .ai_src_len = flags ? size : 0,
                                 .ai_src_addr = flags ? where : NULL,
                                 .ai_dst_len = size,
                                 .ai_dst_addr = where};
    struct rdma_cm_id *id;

    OK(rdma_create_ep(&id, &info, NULL, NULL));
    return id;
}

static void unreliable_client(struct peer peer) {
    struct rdma_cm_id *id = unreliable(0, hear(peer));

    equip(id);
    OK(rdma_connect(id, NULL));
    send_number(id, 13, NULL);
    hear(peer);
}

CASE(unreliable_connection) {
    struct peer peer = start(unreliable_client);
    struct rdma_cm_id *id, *listener = unreliable(RAI_PASSIVE, 0);

    OK(rdma_listen(listener, 1));
    tell(peer, port_of(listener));
    OK(rdma_get_request(listener, &id));
    equip(id);
    OK(rdma_accept(id, NULL));
    EQUAL(receive_number(id), 13);
    tell(peer, 0);
    finish(peer);
}

/* Linux would reject this, but only if the request were quicker than the listener. */
CASE(late_listener) {
    struct rdma_cm_id *listener = new_id(new_channel(), RDMA_PS_TCP);

    OK(rdma_bind_addr(listener, address(addresses[0], 0)));
    struct rdma_cm_id *id = routed(new_channel(), RDMA_PS_TCP, addresses[0], port_of(listener));
    OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 5}));
    OK(rdma_listen(listener, 1));
    NEXT(listener->channel, CONNECT_REQUEST);
}
