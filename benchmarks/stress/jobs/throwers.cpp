// Throws on many threads, in every shape that the native library looks into, and then terminates.
// Usage: throwers FOLDER THREADS THROWS. With THREADS of 0 it overruns a buffer on purpose.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

extern "C" {
extern volatile int fr_every_throw;
int fr_start(int journal, int stacks, int dump, int lock, int signal_number);
int fr_catch_terminate();
const char *fr_last_what();
size_t fr_last_throw(char *buffer, size_t capacity);
size_t fr_place(unsigned index, char *buffer, size_t capacity);
}

constexpr unsigned PLACES = 129;  // 128, and the rest as one
constexpr size_t SITES = 200;     // more than the library has places for
static std::atomic<long> thrown, rethrown, misread;

namespace c10 {
// Laid out as PyTorch's, whose message the library reads without calling what().
struct Error : std::exception {
  explicit Error(std::string text) : message(std::move(text)) {}
  const char *what() const noexcept override { return message.c_str(); }
  std::string message;
};
}  // namespace c10

struct Padding {
  virtual ~Padding() = default;
  long unused[3] = {};
};
struct SecondBase : Padding, std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct VirtualBase : Padding, virtual std::runtime_error {
  explicit VirtualBase(const std::string &text) : std::runtime_error(text) {}
};
struct WithoutText : std::exception {
  const char *what() const noexcept override { return nullptr; }
};
struct ThrowsInWhat : std::runtime_error {
  using std::runtime_error::runtime_error;
  const char *what() const noexcept override {
    try {
      thrown++;
      throw 0;
    } catch (int) {
    }
    return std::runtime_error::what();
  }
};

template <size_t Site>
void throw_at(const std::string &text) {
  thrown++;
  if constexpr (Site % 7 == 0) throw Site;
  else if constexpr (Site % 7 == 1) throw WithoutText();
  else if constexpr (Site % 7 == 2) throw c10::Error(text);
  else if constexpr (Site % 7 == 3) throw SecondBase(text);
  else if constexpr (Site % 7 == 4) throw VirtualBase(text);
  else if constexpr (Site % 7 == 5) throw ThrowsInWhat(text);
  else throw std::runtime_error(text);
}

template <size_t... Sites>
void throw_from(size_t site, const std::string &text, std::index_sequence<Sites...>) {
  static void (*const sites[])(const std::string &) = {throw_at<Sites>...};
  sites[site](text);
}

// Leaves an exception for another thread, and rethrows the one that was left before.
static void pass_on(std::exception_ptr error) {
  static std::mutex lock;
  static std::exception_ptr left;
  {
    std::lock_guard<std::mutex> guard(lock);
    std::swap(error, left);
  }
  try {
    if (error) std::rethrow_exception(error);
  } catch (...) {
    rethrown++;
  }
}

static void throw_many(size_t thread, size_t count) {
  for (size_t n = 0; n < count; n++) {
    size_t site = (thread * 31 + n) % SITES;
    std::string text(n * 37 % 3000, char('a' + thread % 26));
    try {
      throw_from(site, text, std::make_index_sequence<SITES>());
    } catch (...) {
      misread += fr_last_what() != (site % 7 < 2 ? "" : text.substr(0, 1023));
      std::vector<char> exact(n * 13 % 1500);  // so that one byte too many is caught
      if (n % 8 == 0) fr_last_throw(exact.data(), exact.size());
      pass_on(std::current_exception());
    }
  }
}

// Keeps each place's latest description in a file of its own.
static void read_places(const std::string &folder) {
  std::vector<char> buffer(32768);
  for (unsigned index = 0; index < PLACES; index++) {
    size_t size = fr_place(index, buffer.data(), buffer.size());
    if (!size) continue;
    FILE *file = fopen((folder + "/place-" + std::to_string(index)).c_str(), "w");
    fwrite(buffer.data(), 1, size, file);
    fclose(file);
  }
}

int main(int, char **arguments) {
  std::string folder = arguments[1];
  size_t threads = std::stoul(arguments[2]), count = std::stoul(arguments[3]);
  int journal = open((folder + "/journal").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  fcntl(journal, F_SETSIG, 1);  // the tag by which the library knows its journal
  if (fr_start(journal, -1, -1, -1, SIGUSR2) || !fr_catch_terminate()) return 2;
  fr_every_throw = 1;
  if (!threads) {
    throw_many(0, 1);
    return fr_last_throw(std::vector<char>(1).data(), 4096) == 0;
  }

  std::atomic<bool> throwing = true;
  std::thread reader([&] {
    while (throwing) read_places(folder);
    read_places(folder);
  });
  std::vector<std::thread> throwers;
  for (size_t n = 0; n < threads; n++) throwers.emplace_back(throw_many, n, count);
  for (auto &thread : throwers) thread.join();
  throwing = false;
  reader.join();
  printf("%ld %ld %ld\n", thrown.load(), rethrown.load(), misread.load());
  fflush(stdout);

  // Several threads leave an exception uncaught at once, while others are still throwing.
  for (size_t n = 0; n < threads; n++) {
    std::thread([=] {
      throw_many(n, n % 2 ? size_t(-1) : 50);
      throw VirtualBase("the last words");
    }).detach();
  }
  sleep(60);
}
