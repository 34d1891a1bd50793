/* Making and destroying objects, and the errors that bad arguments get. */
#include <endian.h>

#include "../harness/harness.h"

CASE(the_port_is_usable_and_others_do_not_exist, SOLO) {
    EQUAL(port.state, IBV_PORT_ACTIVE);
    __be16 pkey;
    OK(ibv_query_pkey(context, 1, 0, &pkey));
    EQUAL(be16toh(pkey), 0xffff);

    struct ibv_port_attr other;
    union ibv_gid gid;
    EQUAL(ibv_query_port(context, 0, &other), EINVAL);
    EQUAL(ibv_query_port(context, limits.phys_port_cnt + 1, &other), EINVAL);
    EQUAL(ibv_query_gid(context, 1, port.gid_tbl_len, &gid), -1);
    EQUAL(ibv_query_pkey(context, 1, port.pkey_tbl_len, &pkey), -1);
}

CASE(an_object_in_use_cannot_be_destroyed, SOLO) {
    struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
    struct ibv_cq *cq = new_cq(channel);
    struct ibv_srq *srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}));
    struct ibv_qp *qp = new_qp(OPTIONS(.cq = cq, .srq = srq));
    struct ibv_ah_attr path = path_to(address_of(qp));

    EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
    EQUAL(ibv_destroy_cq(cq), EBUSY);
    EQUAL(ibv_destroy_srq(srq), EBUSY);
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    destroy_qp(qp);
    OK(ibv_destroy_comp_channel(channel));
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_srq(srq));

    struct ibv_mr *mr = new_region(1).mr;
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_dereg_mr(mr));
    struct ibv_ah *ah = MADE(ibv_create_ah(pd, &path));
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_ah(ah));
    close_device();
}

CASE(registration_checks_the_range_and_the_rights, SOLO) {
    size_t page = getpagesize();
    uint8_t *pages = map_pages(4 * page);
    OK(mprotect(pages + page, page, PROT_READ));
    OK(mprotect(pages + 2 * page, page, PROT_NONE));

    REFUSED(ibv_reg_mr(pd, pages, page, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(pd, pages, page, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    REFUSED(ibv_reg_mr(pd, pages, page, 1 << 15), EINVAL);
    REFUSED(ibv_reg_mr(pd, pages, SIZE_MAX - page, 0), EINVAL);
    REFUSED(ibv_reg_mr(pd, pages, page + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    REFUSED(ibv_reg_mr(pd, pages, 2 * page + 1, 0), EFAULT);
    OK(munmap(pages + 2 * page, page));
    REFUSED(ibv_reg_mr(pd, pages + 2 * page, page + 1, 0), EFAULT);

    MADE(ibv_reg_mr(pd, pages, 2 * page, IBV_ACCESS_REMOTE_READ));
    MADE(ibv_reg_mr(pd, pages, page, ALL_RIGHTS | IBV_ACCESS_RELAXED_ORDERING));
}

CASE(completion_queues_check_their_arguments, SOLO) {
    REFUSED(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);
}

CASE(completion_queue_sizes_round_up_to_one_below_a_power_of_two, CORDAGE_ONLY) {
    static const int sizes[][2] = {{1, 1}, {2, 3}, {100, 127}, {127, 127}, {128, 255}};
    EACH(size, sizes)
        EQUAL(MADE(ibv_create_cq(context, (*size)[0], NULL, NULL, 0))->cqe, (*size)[1]);
}

CASE(queue_pairs_check_their_capacities, SOLO) {
    struct ibv_qp_init_attr good = qp_init_attr(OPTIONS());
    uint32_t depth = limits.max_qp_wr + 1, sges = limits.max_sge + 1;
    const struct ibv_qp_cap excessive[] = {
        {depth, 1, 1, 1, 0}, {1, depth, 1, 1, 0}, {1, 1, sges, 1, 0},
        {1, 1, 1, sges, 0},  {1, 1, 1, 1, MIB},
    };
    EACH(cap, excessive) {
        step("capacities %td", cap - excessive);
        struct ibv_qp_init_attr init = good;
        init.cap = *cap;
        REFUSED(ibv_create_qp(pd, &init), EINVAL);
    }

    struct ibv_qp_init_attr init = good;
    CHECK(MADE(ibv_create_qp(pd, &init))->qp_num < 1 << 24);
    CHECK(init.cap.max_send_wr >= DEPTH && init.cap.max_recv_wr >= DEPTH);
    CHECK(init.cap.max_send_sge >= MAX_SGE && init.cap.max_recv_sge >= MAX_SGE);
    CHECK(init.cap.max_inline_data >= MAX_INLINE);
    MADE(new_qp(OPTIONS(.depth = 0)));
}

CASE(an_address_handle_needs_a_port, SOLO) {
    struct ibv_ah_attr path = path_to(address_of(new_qp(OPTIONS(.type = IBV_QPT_UD))));
    path.port_num = limits.phys_port_cnt + 1;
    REFUSED(ibv_create_ah(pd, &path), EINVAL);
}
