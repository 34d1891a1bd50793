/* UD and UC, where a message that cannot be delivered is dropped without a word. */
#include "../harness/harness.h"

static size_t mtu_bytes(void) { return 128 << port.active_mtu; }

static struct ibv_send_wr datagram(uint64_t id, struct ibv_sge *sge, struct address to) {
    struct ibv_ah_attr path = path_to(to);
    struct ibv_send_wr wr = request(IBV_WR_SEND, id, sge, (struct remote){0});
    wr.wr.ud.ah = MADE(ibv_create_ah(pd, &path));
    wr.wr.ud.remote_qpn = to.qpn;
    wr.wr.ud.remote_qkey = QKEY;
    return wr;
}

CASE(a_datagram_lands_behind_the_header_room_and_can_be_answered, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UD));
    struct address peer = peer_of(qp);
    struct region in = new_region(8 * KIB), out = new_region(8 * KIB);
    const size_t sizes[] = {0, 1, mtu_bytes() - 1, mtu_bytes()};
    EACH(size, sizes) {
        step("%zu bytes", *size);
        struct ibv_sge sge = piece(out, 0, *size);
        struct ibv_send_wr wr = datagram(1, &sge, peer);
        fill(out.bytes, *size, *size + is_target);
        post_receive(qp, 2, piece(in, 0, GRH + *size));
        barrier();
        if (!is_target) {
            /* Unsignalled, because the answer could overtake its completion. */
            wr.send_flags = 0;
            OK(try_post(qp, wr));
        }
        struct ibv_wc wc = DONE(qp, 2);
        EQUAL(wc.byte_len, GRH + *size);
        EQUAL(wc.src_qp, peer.qpn);
        EQUAL(wc.slid, peer.lid);
        CHECK(holds(in.bytes + GRH, *size, *size + !is_target));
        if (is_target) {
            wr.wr.ud.ah = MADE(ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)in.bytes, 1));
            OK(try_post(qp, wr));
            DONE(qp, 1);
        }
    }
}

CASE(a_global_route_puts_a_header_in_the_buffer, PAIR | CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UD));
    struct address peer = peer_of(qp);
    struct region region = new_region(GRH + 8);
    for (int global = 0; global < 2; global++) {
        if (is_target)
            post_receive(qp, 1, piece(region, 0, GRH + 8));
        barrier();
        if (is_target) {
            EQUAL(!!(DONE(qp, 1).wc_flags & IBV_WC_GRH), global);
            CHECK(!global || !memcmp(&((struct ibv_grh *)region.bytes)->sgid, &peer.gid, 16));
            continue;
        }
        struct ibv_sge sge = piece(region, 0, 8);
        struct ibv_send_wr wr = datagram(1, &sge, peer);
        struct ibv_ah_attr path = path_to(peer);
        path.is_global = global;
        wr.wr.ud.ah = MADE(ibv_create_ah(pd, &path));
        OK(try_post(qp, wr));
        DONE(qp, 1);
    }
}

CASE(a_datagram_with_a_wrong_key_or_address_is_dropped, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UD));
    struct address peer = peer_of(qp);
    struct region region = new_region(KIB);
    if (is_target)
        post_receive(qp, 1, piece(region, 0, KIB));
    barrier();
    if (is_target) {
        EQUAL(DONE(qp, 1).byte_len, GRH + 3);
        return;
    }
    for (int length = 1; length <= 3; length++) {
        struct ibv_sge sge = piece(region, 0, length);
        struct ibv_send_wr wr = datagram(length, &sge, peer);
        wr.wr.ud.remote_qkey += length == 1;
        wr.wr.ud.remote_qpn ^= (length == 2) << 22;
        OK(try_post(qp, wr));
        DONE(qp, length);
    }
}

/* Soft-RoCE drops it and reports success. */
CASE(a_datagram_longer_than_the_mtu_fails, CORDAGE_ONLY) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UD));
    struct ibv_sge sge = piece(new_region(8 * KIB), 0, mtu_bytes() + 1);
    OK(try_post(qp, datagram(1, &sge, address_of(qp))));
    EXPECT(qp, 1, IBV_WC_LOC_LEN_ERR);
}

CASE(a_message_without_a_receive_is_lost_and_the_next_arrives, EVERY_PATH) {
    static const enum ibv_qp_type types[] = {IBV_QPT_UC, IBV_QPT_UD};
    struct region region = new_region(KIB);
    struct ibv_qp *reliable = connected(OPTIONS());
    EACH(type, types) {
        struct ibv_qp *qp = connected(OPTIONS(.type = *type));
        struct address peer = peer_of(qp);
        for (int length = 1; length <= 2; length++) {
            step("type %d, message %d", *type, length);
            if (is_target && length == 2)
                post_receive(qp, 2, piece(region, 0, KIB));
            barrier();
            if (!is_target) {
                struct ibv_sge sge = piece(region, 0, length);
                OK(try_post(qp, datagram(length, &sge, peer)));
                DONE(qp, length);
                /* This follows the message, so its completion shows that the message is in. */
                post(reliable, IBV_WR_ATOMIC_FETCH_AND_ADD, 3, piece(region, 0, 8),
                     remote_at(region, 512));
                DONE(reliable, 3);
            }
            barrier();
        }
        if (is_target)
            EQUAL(DONE(qp, 2).byte_len, 2 + (*type == IBV_QPT_UD ? GRH : 0));
    }
}

CASE(an_unreliable_write_with_a_bad_key_changes_nothing, EVERY_PATH) {
    struct ibv_qp *qp = connected(OPTIONS(.type = IBV_QPT_UC));
    struct region region = new_region(64);
    if (is_target)
        OK(try_receive(qp, 2, NULL, 0));
    barrier();
    if (!is_target) {
        fill(region.bytes, 64, 1);
        struct remote bad = {region.peer.address, ~region.peer.key};
        post(qp, IBV_WR_RDMA_WRITE, 1, piece(region, 0, 64), bad);
        post_send(qp, 2, piece(region, 0, 0));
        DONE(qp, 1);
    }
    DONE(qp, 2);
    CHECK(!is_target || is_zero(region.bytes, 64));
}
