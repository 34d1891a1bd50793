// The peer of crates/tasks/examples/rates.rs: the same two shapes on oneTBB, with two threads.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_group.h>

using Clock = std::chrono::steady_clock;

static double rate(size_t tasks, Clock::time_point start) {
    return tasks / std::chrono::duration<double>(Clock::now() - start).count();
}

static void nothing() { asm volatile("" ::: "memory"); }

static double independent(size_t count) {
    auto start = Clock::now();
    tbb::task_group group;
    for (size_t task = 0; task < count; task++)
        group.run([] { nothing(); });
    group.wait();
    return rate(count, start);
}

// Building the graph is timed, and taking it down is not.
static double wavefront(size_t side) {
    using namespace tbb::flow;
    auto start = Clock::now();
    graph graph;
    std::deque<continue_node<continue_msg>> cells;
    for (size_t at = 0; at < side * side; at++) {
        cells.emplace_back(graph, [](const continue_msg &) { nothing(); });
        if (at >= side)
            make_edge(cells[at - side], cells[at]);
        if (at % side > 0)
            make_edge(cells[at - 1], cells[at]);
    }
    cells[0].try_put(continue_msg());
    graph.wait_for_all();
    return rate(side * side, start);
}

int main(int count, char **arguments) {
    if (count != 3)
        return 2;
    tbb::global_control threads(tbb::global_control::max_allowed_parallelism, 2);
    auto shape = std::strcmp(arguments[1], "wavefront") == 0 ? wavefront : independent;
    size_t size = std::strtoul(arguments[2], nullptr, 10);
    shape(size);
    std::printf("%f\n", shape(size));
}
