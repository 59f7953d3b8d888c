/* Which instructions this processor has. They go by Linux's names. The processor itself is asked,
 * since /proc/cpuinfo may be absent, or under an emulator describe another. */
#include "native.h"

#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

#if defined __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { XMM = 0, YMM = 0x6, ZMM = 0xe6 }; /* The registers that the system must save, as bits of XCR0. */

static const struct { const char *name; unsigned leaf, subleaf, word, bit, registers; } features[] = {
    {"sse2", 1, 0, EDX, 26, XMM},              {"pni", 1, 0, ECX, 0, XMM},
    {"ssse3", 1, 0, ECX, 9, XMM},              {"fma", 1, 0, ECX, 12, YMM},
    {"sse4_1", 1, 0, ECX, 19, XMM},            {"sse4_2", 1, 0, ECX, 20, XMM},
    {"movbe", 1, 0, ECX, 22, XMM},             {"popcnt", 1, 0, ECX, 23, XMM},
    {"avx", 1, 0, ECX, 28, YMM},               {"f16c", 1, 0, ECX, 29, YMM},
    {"bmi1", 7, 0, EBX, 3, XMM},               {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, XMM},               {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},          {"adx", 7, 0, EBX, 19, XMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},        {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},          {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},         {"avx512_vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, XMM},               {"avx512_vnni", 7, 0, ECX, 11, ZMM},
    {"avx512_bitalg", 7, 0, ECX, 12, ZMM},     {"avx512_vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512_fp16", 7, 0, EDX, 23, ZMM},       {"avx_vnni", 7, 1, EAX, 4, YMM},
    {"avx512_bf16", 7, 1, EAX, 5, ZMM},        {"abm", 0x80000001, 0, ECX, 5, XMM},
    {"sse4a", 0x80000001, 0, ECX, 6, XMM},     {"xop", 0x80000001, 0, ECX, 11, YMM},
    {"fma4", 0x80000001, 0, ECX, 16, YMM},     {"tbm", 0x80000001, 0, ECX, 21, XMM},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
  return words[word];
}

static int is_present(size_t i) {
  unsigned saved = 0;
  if (cpuid(1, 0, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if ((saved & features[i].registers) != features[i].registers) return 0;
  if (features[i].subleaf && features[i].subleaf > cpuid(features[i].leaf, 0, EAX)) return 0;
  return cpuid(features[i].leaf, features[i].subleaf, features[i].word) >> features[i].bit & 1;
}

#else

/* Linux has a bit for each, and macOS a number, but none for what no Mac has. */
static const struct { const char *name; int word, bit; const char *number; } features[] = {
    {"asimd", 1, 1, "hw.optional.neon"},
    {"asimdhp", 1, 10, "hw.optional.arm.FEAT_FP16"},
    {"asimddp", 1, 20, "hw.optional.arm.FEAT_DotProd"},
    {"asimdfhm", 1, 23, "hw.optional.arm.FEAT_FHM"},
    {"i8mm", 2, 13, "hw.optional.arm.FEAT_I8MM"},
    {"bf16", 2, 14, "hw.optional.arm.FEAT_BF16"},
    {"sve", 1, 22, NULL},
    {"sve2", 2, 1, NULL},
};

#ifdef __linux__
#include <sys/auxv.h>
static int is_present(size_t i) { return getauxval(features[i].word == 1 ? AT_HWCAP : AT_HWCAP2) >> features[i].bit & 1; }
#else
static int is_present(size_t i) { return features[i].number && system_number(features[i].number); }
#endif
#endif

EXPORTED int metasched_native_has_feature(const char *name) {
  for (size_t i = 0; i < COUNT(features); i++)
    if (!strcmp(features[i].name, name)) return is_present(i);
  return 0;
}
