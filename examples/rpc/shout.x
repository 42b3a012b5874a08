/* A service that returns its argument in capitals. */
typedef opaque text<>;

program SHOUT_PROGRAM {
	version SHOUT_VERSION {
		text SHOUT(text) = 1;
	} = 1;
} = 0x20000049;
