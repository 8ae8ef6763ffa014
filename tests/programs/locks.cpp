// locks MODE: threads that wait for each other in several ways, and time their own waits.
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "stage.h"
#include "work.h"

std::mutex table_lock, quiet_lock, queue_lock;
std::condition_variable work_ready;
pthread_barrier_t meeting;
sem_t tickets;
static std::atomic<bool> done;
static double waited_s;

__attribute__((noipa)) void rebuild_table() {
    std::lock_guard<std::mutex> held(table_lock);
    WORK_FOR(now, 0.02);
}

__attribute__((noipa)) void look_up() {
    double start = now();
    std::lock_guard<std::mutex> held(table_lock); // @waiter
    waited_s += now() - start;
}

static void contend() {
    std::thread holder([] {
        pthread_setname_np(pthread_self(), "holder");
        for (int round = 0; round < 70; round++) {
            rebuild_table();
            WORK_FOR(now, 0.002);
        }
        done = true;
    });
    while (!done) {
        look_up();
        std::lock_guard<std::mutex> held(quiet_lock);
        WORK_FOR(now, 0.004);
    }
    holder.join();
    note("waited_s", waited_s, 0);
}

static void await_work() {
    std::unique_lock<std::mutex> held(queue_lock);
    work_ready.wait(held, [] { return done.load(); });
}

static void call_it_a_day() {
    std::lock_guard<std::mutex> held(queue_lock);
    done = true;
    work_ready.notify_all();
}

// One thread waits in each way while the main thread works.
static void idle() {
    pthread_barrier_init(&meeting, nullptr, 2);
    std::thread pooled(await_work), meets([] { pthread_barrier_wait(&meeting); }), queues([] { require(!sem_wait(&tickets), "it waits"); });
    std::thread joins([&] { pooled.join(); });
    WORK_FOR(now, 1);
    call_it_a_day();
    pthread_barrier_wait(&meeting);
    sem_post(&tickets);
    for (auto *thread : {&meets, &queues, &joins})
        thread->join();
}

static void meet(double first_s, double second_s) {
    pthread_barrier_init(&meeting, nullptr, 2);
    auto work = [](double seconds) {
        for (int round = 0; round < 15; round++) {
            WORK_FOR(now, seconds);
            pthread_barrier_wait(&meeting);
        }
    };
    std::thread other(work, second_s);
    work(first_s);
    other.join();
}

// A thousand threads sleep, while two hundred more come and go.
static void crowd() {
    std::vector<std::thread> pool;
    for (int thread = 0; thread < 1000; thread++)
        pool.emplace_back(await_work);
    gate("full", 0);
    for (int thread = 0; thread < 200; thread++)
        std::thread([] {
            pthread_setname_np(pthread_self(), "brief");
            usleep(5000);
        }).join();
    call_it_a_day();
    for (auto &thread : pool)
        thread.join();
}

// Two threads hand one token back and forth as fast as they can.
static void rally() {
    // Waking another CPU can be so slow, in a guest, that the rate would fit the budget.
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(sched_getcpu(), &own);
    sched_setaffinity(0, sizeof own, &own);
    sem_t back;
    sem_init(&back, 0, 0);
    std::thread other([&] {
        while (sem_wait(&tickets), !done)
            spin(3e-6), sem_post(&back);
    });
    double start = now(), cpu_start = cpu_now(), rounds = 0;
    for (; now() < start + 4; rounds++)
        spin(3e-6), sem_post(&tickets), sem_wait(&back);
    note("cpu_s", cpu_now() - cpu_start, 0);
    note("rounds", rounds, 0);
    done = true;
    sem_post(&tickets);
    other.join();
}

int main(int argc, char **argv) {
    require(argc == 2, "a mode is given");
    const std::string mode = argv[1];
    sem_init(&tickets, 0, 0);
    gate("start", 0);
    if (mode == "contend")
        contend();
    else if (mode == "idle")
        idle();
    else if (mode == "equal")
        meet(0.1, 0.1);
    else if (mode == "unequal")
        meet(0.05, 0.1);
    else if (mode == "crowd")
        crowd();
    else
        rally();
}
