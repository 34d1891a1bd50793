/*
 * usage: card list|builders COUNT [PAUSE]
 *
 * Sends COUNT messages of 1,000 bytes through a queue pair of rxe0 that is connected to itself, and
 * prints the first thing that fails. With PAUSE, it waits for a line after that many messages, and at
 * its end. `builders` uses ibv_wr_* and an extended completion queue.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LEN = 1000, RECEIVE = 1 << 20 };

#define NEED(step, ok) \
	if (!(ok)) { \
		printf("%s: %s\n", step, strerror(errno)); \
		exit(0); \
	}

static char memory[2 * LEN];

static void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num, .min_rnr_timer = 12, .timeout = 20, .retry_cnt = 7,
		.rnr_retry = 7, .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}},
	};
	NEED("query_gid", !ibv_query_gid(qp->context, 1, 1, &to.ah_attr.grh.dgid));
	NEED("init", !ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	NEED("rtr", !ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	NEED("rts", !ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct ibv_wc next(struct ibv_cq *cq, struct ibv_cq_ex *extended)
{
	struct ibv_wc wc;
	if (!extended) {
		while (ibv_poll_cq(cq, 1, &wc) == 0) {}
		return wc;
	}
	while (ibv_start_poll(extended, &(struct ibv_poll_cq_attr){0}) == ENOENT) {}
	wc = (struct ibv_wc){.wr_id = extended->wr_id, .status = extended->status};
	ibv_end_poll(extended);
	return wc;
}

static void pause_at(const char *place)
{
	puts(place);
	for (int c = 0; c != '\n' && c != EOF;) c = getchar();
}

static long milliseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int argc, char **argv)
{
	if (argc < 3) return 2;
	setlinebuf(stdout);
	int builders = !strcmp(argv[1], "builders"), count = atoi(argv[2]);
	int pause = argc > 3 ? atoi(argv[3]) : -1;
	struct ibv_device **device = ibv_get_device_list(NULL);
	while (*device && strcmp(ibv_get_device_name(*device), "rxe0")) device++;
	struct ibv_context *context = *device ? ibv_open_device(*device) : NULL;
	NEED("open_device", context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
	NEED("reg_mr", mr);
	struct ibv_cq_ex *extended =
		builders ? ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 16}) : NULL;
	struct ibv_cq *cq = builders ? ibv_cq_ex_to_cq(extended) : ibv_create_cq(context, 16, NULL, NULL, 0);
	NEED("create_cq", cq);
	struct ibv_qp_init_attr_ex wish = {
		.send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (builders ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = pd, .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(context, &wish);
	NEED("create_qp", qp);
	connect_to_itself(qp);

	long start = milliseconds();
	for (int n = 1; n <= count; n++) {
		struct ibv_sge from = {(uintptr_t)memory, LEN, mr->lkey};
		struct ibv_sge into = {(uintptr_t)memory + LEN, LEN, mr->lkey};
		struct ibv_recv_wr receive = {.wr_id = RECEIVE + n, .sg_list = &into, .num_sge = 1}, *bad_receive;
		struct ibv_send_wr send = {.wr_id = n, .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
		memset(memory, n, LEN);
		NEED("post_recv", !(errno = ibv_post_recv(qp, &receive, &bad_receive)));
		if (builders) {
			struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(qp);
			ibv_wr_start(builder);
			builder->wr_id = n;
			builder->wr_flags = 0;
			ibv_wr_send(builder);
			ibv_wr_set_sge(builder, from.lkey, from.addr, from.length);
			NEED("wr_complete", !(errno = ibv_wr_complete(builder)));
		} else {
			NEED("post_send", !(errno = ibv_post_send(qp, &send, &bad)));
		}
		int status[2] = {0};
		for (int taken = 0; taken < 2; taken++) {
			struct ibv_wc wc = next(cq, extended);
			status[wc.wr_id >= RECEIVE] = wc.status;
		}
		int arrived = !memcmp(memory, memory + LEN, LEN);
		if (status[0] || status[1] || !arrived) {
			printf("message %d: send %d, receive %d, arrived %d\n", n, status[0], status[1], arrived);
			return 0;
		}
		if (n == pause) pause_at("paused");
	}
	printf("done in %ld ms\n", milliseconds() - start);
	if (pause >= 0) pause_at("ending");
	NEED("destroy", !(errno = ibv_destroy_qp(qp) ?: ibv_destroy_cq(cq) ?: ibv_dereg_mr(mr) ?: ibv_dealloc_pd(pd)));
	return ibv_close_device(context);
}
