/* A MODEL of Intel's tile instructions, written from their manual, to preload on any x86-64.
 *
 * Each of them traps, and is decoded and carried out here. Whatever a processor would refuse aborts. */
#define _GNU_SOURCE
#include <assert.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define OWN __thread __attribute__((tls_model("initial-exec")))

typedef union { float real; uint32_t whole; uint16_t halves[2]; uint8_t bytes[4]; } Word;

static OWN struct { uint8_t palette, start, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } config;
static OWN Word tiles[8][16][16];
static _Atomic int is_granted;
_Atomic long products, configurations;

int arch_prctl(int code, long feature) {
  assert(code == 0x1023 && feature == 18);
  return (is_granted = !getenv("REFUSE_TILES")) - 1;
}

static float widened(uint16_t half) { return (Word){.whole = (uint32_t)half << 16}.real; }
static int number(uint8_t byte, int is_signed) { return is_signed ? (int8_t)byte : byte; }

/* For bytes, the high bit of `prefix` says that the left is signed, and the low bit the right. */
static void multiply(int is_real, int prefix, int c, int a, int b) {
  assert(c != a && a != b && b != c && config.rows[c] && config.rows[c] == config.rows[a]);
  assert(config.bytes[c] == config.bytes[b] && config.bytes[a] == 4 * config.rows[b]);
  const int left_is_signed = prefix >= 2, right_is_signed = prefix & 1;
  for (int m = 0; m < config.rows[c]; m++)
    for (int k = 0; k < config.rows[b]; k++)
      for (int n = 0; n < config.bytes[c] / 4; n++) {
        Word *total = &tiles[c][m][n], x = tiles[a][m][k], y = tiles[b][k][n];
        for (int i = 0; is_real && i < 2; i++) total->real += widened(x.halves[i]) * widened(y.halves[i]);
        for (int i = 0; !is_real && i < 4; i++)
          total->whole += number(x.bytes[i], left_is_signed) * number(y.bytes[i], right_is_signed);
      }
  products++;
}

static void carry_out(int signal, siginfo_t *info, void *context) {
  static const int named[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  assert(code[0] == 0xc4 && (code[1] & 31) == 2 && is_granted); /* VEX, in the map 0F38. */
  const int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6, tile = code[4] >> 3 & 7;
  int base = code[4] & 7;
  if (mode == 3) {
    assert(opcode == 0x5e || (opcode == 0x5c && prefix == 2));
    multiply(opcode == 0x5c, prefix, tile, base, ~code[2] >> 3 & 15);
  } else {
    int64_t scaled = 0;
    if (base == 4) {
      const int index = (*next >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
      scaled = index == 4 ? 0 : registers[named[index]] << (*next >> 6);
      base = *next++ & 7;
    }
    assert(mode || base != 5);
    char *address = (char *)registers[named[base | (code[1] & 0x20 ? 0 : 8)]];
    address += mode == 1 ? *(int8_t *)next : mode == 2 ? *(int32_t *)next : 0;
    next += mode * mode;
    if (opcode == 0x49 && prefix == 1) {
      memcpy(address + scaled, &config, sizeof config);
    } else if (opcode == 0x49) {
      memcpy(&config, address + scaled, sizeof config);
      assert(config.palette == 1 && !config.start);
      for (int n = 0; n < 16; n++)
        assert(config.rows[n] <= 16 * (n < 8) && config.bytes[n] <= 64 && !config.rows[n] == !config.bytes[n]);
      memset(tiles, 0, sizeof tiles);
      configurations++;
    } else {
      assert(opcode == 0x4b && prefix >= 2 && config.rows[tile] && config.bytes[tile] % 4 == 0);
      for (int row = 0; row < config.rows[tile]; row++, address += scaled)
        prefix == 3 ? memcpy(tiles[tile][row], address, config.bytes[tile]) : memcpy(address, tiles[tile][row], config.bytes[tile]);
    }
  }
  registers[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void install(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = carry_out, .sa_flags = SA_SIGINFO}, NULL);
}
