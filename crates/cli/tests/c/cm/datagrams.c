/* The UDP port space and multicast. */
#include "cm.h"

enum { UNSUPPORTED = 1, REJECTED = 2 };

static struct event ask(struct rdma_cm_id *id, enum rdma_cm_event_type outcome) {
    equip(id);
    OK(rdma_connect(id, &(struct rdma_conn_param){.private_data = "who", .private_data_len = 4}));
    return next(id->channel, outcome, __FILE__, __LINE__);
}

static void datagram_client(struct peer peer) {
    struct rdma_event_channel *channel = new_channel();
    int port = hear(peer);
    struct rdma_cm_id *id = routed(channel, RDMA_PS_UDP, addresses[0], port);
    struct event answer = ask(id, RDMA_CM_EVENT_ESTABLISHED);

    CHECK(answer.cm.param.ud.private_data_len == 136 && !strcmp(answer.data, "me"));
    EQUAL(answer.cm.param.ud.qkey, RDMA_UDP_QKEY);
    send_number(id, 11, &answer.cm.param.ud);

    answer = ask(routed(channel, RDMA_PS_UDP, addresses[0], port), RDMA_CM_EVENT_UNREACHABLE);
    CHECK(answer.cm.status == REJECTED && !strcmp(answer.data, "no"));
    hear(peer);
    EQUAL(
        ask(routed(channel, RDMA_PS_UDP, addresses[0], port), RDMA_CM_EVENT_UNREACHABLE).cm.status,
        UNSUPPORTED);
}

CASE(udp_port_space) {
    struct peer peer = start(datagram_client);
    struct rdma_cm_id *listener = listening(new_channel(), RDMA_PS_UDP, addresses[0], 1);

    tell(peer, port_of(listener));
    struct event request = NEXT(listener->channel, CONNECT_REQUEST);
    CHECK(request.cm.param.ud.private_data_len == 180 && !strcmp(request.data, "who"));
    equip(request.cm.id);
    OK(rdma_accept(request.cm.id,
                   &(struct rdma_conn_param){.private_data = "me", .private_data_len = 3}));
    EQUAL(receive_number(request.cm.id), 11);

    struct rdma_cm_id *second = NEXT(listener->channel, CONNECT_REQUEST).cm.id;
    OK(rdma_reject(second, "no", 3));
    destroy(listener);
    tell(peer, 0);
    finish(peer);
}

static const char *group(int index) {
    static const char *const groups[][2] = {{"239.1.2.3", "239.1.2.4"}, {"ff0e::1:3", "ff0e::1:4"}};

    return groups[strchr(addresses[0], ':') != NULL][index];
}

static struct rdma_cm_id *member(void) {
    struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_UDP);

    OK(rdma_bind_addr(id, address(addresses[0], 0)));
    equip(id);
    return id;
}

static struct rdma_ud_param join(struct rdma_cm_id *id, int index, uint32_t flags) {
    struct rdma_cm_join_mc_attr_ex attr = {RDMA_CM_JOIN_MC_ATTR_ADDRESS |
                                               RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
                                           flags, address(group(index), 0)};

    OK(rdma_join_multicast_ex(id, &attr, &attr));
    struct rdma_ud_param joined = NEXT(id->channel, MULTICAST_JOIN).cm.param.ud;
    CHECK(joined.private_data == &attr && joined.qp_num == 0xffffff &&
          joined.qkey == RDMA_UDP_QKEY);
    return joined;
}

static void multicast_sender(struct peer peer) {
    struct rdma_cm_id *id = member();
    struct rdma_ud_param first = join(id, 0, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
    struct rdma_ud_param second = join(id, 1, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);

    hear(peer);
    send_number(id, 1, &first);
    hear(peer);
    send_number(id, 2, &first);
    send_number(id, 3, &second);
    hear(peer);
}

CASE(multicast) {
    struct peer peer = start(multicast_sender);
    struct rdma_cm_id *stays = member(), *leaves = member();

    join(stays, 0, RDMA_MC_JOIN_FLAG_FULLMEMBER);
    join(leaves, 0, RDMA_MC_JOIN_FLAG_FULLMEMBER);
    join(leaves, 1, RDMA_MC_JOIN_FLAG_FULLMEMBER);
    tell(peer, 0);
    CHECK(receive_number(stays) == 1 && receive_number(leaves) == 1);
    OK(rdma_leave_multicast(leaves, address(group(0), 0)));
    tell(peer, 0);
    CHECK(receive_number(stays) == 2 && receive_number(leaves) == 3);
    tell(peer, 0);
    finish(peer);

    /* Leaving takes back an event that was not read. */
    struct rdma_cm_id *hasty = member();
    OK(rdma_join_multicast(hasty, address(group(0), 0), NULL));
    CHECK(readable(hasty->channel, -1));
    OK(rdma_leave_multicast(hasty, address(group(0), 0)));
    CHECK(!readable(hasty->channel, 0));
    destroy(hasty);
    FAILS(rdma_join_multicast(new_id(stays->channel, RDMA_PS_UDP), address(group(0), 0), NULL),
          EINVAL);
}
