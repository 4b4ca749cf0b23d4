millrace-spec(7)

# NAME

millrace-spec - the strings that name Millrace's sources, stages and sinks

# SYNOPSIS

_KIND_[:_ARGUMENT_][,_option_[=_value_]]...

# DESCRIPTION

The command and the library take the same specs. Write \\, for a literal comma.
A _SIZE_ takes a unit such as KiB or GB, and a _TIME_ one of us, ms, s and min.
A _PATH_ of - is a standard stream. The whole spec - is *lines:-*, or *raw:-*
where the stages take or give samples. An input file may be gzip or zstd data.

*full*=block|drop|latest
	For any source or sink: when there is no space, wait, drop the message, or
	keep only the newest. Drops are counted. The default is block. With latest, no
	backlog builds up in a ring or in a sink's buffer.

*append*, *overwrite*
	For any sink that names a _PATH_: keep what the file holds, or empty it. By
	default a sink appends if it takes dead letters, or if any source is a socket,
	a server, a live capture, a named pipe or a device. Otherwise it empties the
	file.

*part*=_N_
	For any stage, and the sinks that show it: the part of a message to work on,
	from 0, or from the end if negative. The default is the last.

# SOURCES

*pull*:_ENDPOINT_ [,queue=_SIZE_]
	A ZeroMQ PULL socket. While the pipeline is full it receives up to _SIZE_
	bytes (64MiB), and then holds back its peers.

*sub*:_ENDPOINT_ [,queue=_SIZE_] [,topic=_PREFIX_]...
	A ZeroMQ SUB socket. With no topic it takes everything. It queues as *pull* does.

*udp*:_HOST_:_PORT_ [,threads=_N_] [,rcvbuf=_SIZE_] [,gro] [,interface=_NAME_]
	A message for each datagram.

*tcp*:_HOST_:_PORT_ [,bind] [,frame=lines|u32be|syslog|raw] [,verbatim]
	A message for each line, for each frame that follows its length, or for each
	syslog record in either framing of RFC 6587. With raw, which is the default
	where the first stage takes samples, the bytes pass as they come.
	Octet-counted syslog that meets lines is refused, unless *verbatim* is given.

*lines*:_PATH_ [,verbatim]
	A message for each line. UTF-16 and UTF-32 with a byte order mark become UTF-8.
	*verbatim* takes the bytes as they are, whatever they look like.

*raw*:_PATH_ [,size=_SIZE_] [,offset=_SIZE_] [,format=_FORMAT_] [,verbatim]
	A message for every _SIZE_ bytes (64KiB) after the offset. A WAV, SigMF or NumPy
	file is refused unless *verbatim* is given.

*wav*:_PATH_ [,size=_SIZE_] [,channel=_N_]
	The samples of a WAV file. Two channels are I and Q, unless one is chosen.

*sigmf*:_PATH_ [,size=_SIZE_] [,channel=_N_]
	The samples of a SigMF recording, by the name of either of its files.

*npy*:_PATH_ [,size=_SIZE_]
	A NumPy array. One dimension is a stream of samples, and with more, each row is
	a message.

*record*:_PATH_
	What the sink of this name saved.

*pcap*:_PATH_
	The packets of a pcap or pcapng capture.

*live*:_INTERFACE_ [,snaplen=_SIZE_] [,promisc] [,buffer=_SIZE_] [,batch]
	Packets captured from an interface.

# STAGES

*match*:_FILE_ [,invert] [,nocase] [,part=_N_] [,allow_empty]
	Keeps messages that hold any line of _FILE_, in any part or in part _N_. With
	*nocase*, _FILE_ must be UTF-8. A file with no patterns is an error, unless
	*allow_empty* is given.

*bpf*:_EXPRESSION_ [,link=_TYPE_] [,unsupported=fail|filter]
	Keeps the packets that *tcpdump*(8) would.

*flows* [,max=_N_] [,interval=_TIME_] [,link=_TYPE_]
	Counts packets and bytes for each 5-tuple, and reports them as JSON lines.

*fir*:_FILE_ [,decimate=_N_] [,fft=_N_] [,format=_FORMAT_] [,skip=_BYTES_]
	Filters a stream of samples with the taps in _FILE_. _FORMAT_ is f32, f64, i8,
	i16, i32, u8, u16 or u32, with a c before it for complex samples. By default it
	is the type that the source or the stage before declares, or else cf32. One
	that contradicts the stream is an error.

*spectrum*:_N_ [,window=_WINDOW_] [,average=_N_] [,shift] [,format=_FORMAT_] [,skip=_BYTES_]
	Turns a stream of samples into power spectra of _N_ bins. _WINDOW_ is hann,
	rect, hamming, blackman or blackmanharris. An unfinished average is emitted at
	the end, and the samples of a partial frame are counted in the summary.

*model*:_FILE_ [,output=_NAME_] [,format=_FORMAT_] [,stateless]
	Scores rows with a trained model, from an ONNX file: a dense network, an LSTM
	or GRU, or an ensemble of trees. A message is one row or several, of the
	stream's type, or else of _FORMAT_, or else of f32. Each row gives the model's
	first output of floats, which for a classifier is the probabilities, or the
	output _NAME_. An LSTM or GRU takes a step for each row, and carries its state
	for each source unless it is *stateless*.

*pass*
	Passes every message unchanged.

*custom*:_FILE_ [,include=_DIR_]... [,define=_NAME_[=_VALUE_]]... [,object=_FILE_]... [,debug]
	Your own stage, from a .c, .cu or .so file. It also takes the options that it
	declares. <millrace/stage.h> describes how to write one. _NAME_ is an identifier.
	The compiler's warnings are shown. An update is refused if the code has changed,
	since new code takes a restart. *object* links code from another compiler, and
	*debug* builds for gdb and cuda-gdb.

# SINKS

*push*:_ENDPOINT_ [,queue=_SIZE_]
	A ZeroMQ PUSH socket.

*pub*:_ENDPOINT_ [,lossy] [,queue=_SIZE_] [,subscribers=_N_] [,topic=_TEXT_]
	A ZeroMQ PUB socket. It waits while it has no subscriber, and goes at the pace
	of the slowest; with *lossy* it drops messages for them, as an ordinary PUB does.
	It can hold the first message until _N_ have subscribed,
	and send _TEXT_ as a part ahead of each message.

*udp*:_HOST_:_PORT_ [,part=_N_] [,lossy] [,gso=off] [,interface=_NAME_] [,ttl=_N_]
	A datagram for each message. An ICMP error, as from a closed port, is a loss
	unless *lossy* is given.

*tcp*:_HOST_:_PORT_ [,bind] [,frame=lines|u32be|syslog|raw] [,verbatim] [,part=_N_] [,clients=_N_] [,lossy] [,queue=_SIZE_]
	A line or a frame for each message. The default is raw for samples, and
	otherwise lines, in which an inner newline is written as \\n unless *verbatim*
	is given. The slowest client sets the pace, and one that leaves with messages
	unread is a loss. With *lossy* the fastest sets it, and a client that falls
	*queue* (128MiB) behind is cut off.

*lines*:_PATH_ [,part=_N_] [,verbatim]
	A line for each message. A final newline is not doubled, and an inner one is
	written as \\n, unless *verbatim* is given.

*raw*:_PATH_ [,part=_N_] [,verbatim]
	The bytes of each message, end to end. With *verbatim* they are not compressed
	whatever the name, and may go to a terminal.

*npy*:_PATH_ [,part=_N_] [,format=_FORMAT_] [,rows[=off]]
	A NumPy array with a row for each message, or with one dimension for a stream
	of samples. *format* is needed if nothing else gives the type.

*record*:_PATH_
	Whole messages, with their times and tags.

*pcap*:_PATH_ [,format=pcap|pcapng] [,link=_TYPE_] [,snaplen=_SIZE_] [,part=_N_]
	A capture file. A packet over 256KiB is lost, unless *snaplen* says to hold it
	or to cut it.

A _PATH_ that ends in .gz or .zst is compressed. The file is locked against other
runs, and SIGHUP reopens it. A message that lacks the part that *part* names is
lost.

# SERVERS

*router*:_ENDPOINT_ [,status] [,envelope=_N_] [,queue=_SIZE_] [,lossy]
	Answers ZeroMQ REQ and DEALER sockets with each request's outputs. A client
	that has _SIZE_ bytes of replies unread (64MiB) is waited for. If it reads
	nothing for a second while there are others, it loses replies and the run
	fails. With *lossy* nobody waits, and that is no failure.

*shm*:_SOCKET_PATH_ [,mode=_OCTAL_] [,clients=_N_] [,max_message=_SIZE_] [,share_state]
	Lends a queue in shared memory to each process that has *--attach*. The socket's mode (600)
	decides who may. It takes up to 64 clients, with messages of up to 4MiB.
	A stage with shared or keyed state needs share_state.

# ZEROMQ

An _ENDPOINT_ starts with tcp://, ipc:// or inproc://. Every kind that has one
also takes these.

*bind*
	Listens instead of connecting.

*also*=_ENDPOINT_
	One more endpoint for the same socket. It may be repeated.

*hwm*=_N_
	libzmq's queue for each peer, in messages (1000; 0 is no limit). For *pull*
	and *sub* over tcp or ipc it is 0, since *queue*= bounds them in bytes. For
	*router* it applies to requests.

*io_threads*=_N_, *sndbuf*=_SIZE_, *rcvbuf*=_SIZE_
	libzmq's threads for this socket, and the kernel's buffers for each connection.

*curve_key*=_FILE_, *curve_server*=_FILE_, *curve_allow*=_FILE_|_FOLDER_|any
	For CURVE: this side's key, the server's public key, and the clients that a
	server admits. A server must have *curve_allow*=; *any* admits every key.

# SEE ALSO

*millrace*(1), *libmillrace*(3)

The manual in share/doc/millrace, under the installation's prefix, explains each
option.
