// java Echo.java PORT: an NIO echo server, and blocking clients of it that are closed while they read.
// It goes on until it is killed.
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.net.SocketException;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.CompletableFuture;

public class Echo {
    static void echo(SelectionKey key) throws IOException {
        SocketChannel channel = (SocketChannel) key.channel();
        ByteBuffer buffer = (ByteBuffer) key.attachment();
        if (channel.read(buffer) < 0) {
            channel.close();
            return;
        }
        channel.write(buffer.flip());
        key.interestOps(buffer.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
        buffer.compact();
    }

    static void serve(ServerSocketChannel listener) {
        try (Selector selector = Selector.open()) {
            listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
            while (selector.select() >= 0) {
                for (SelectionKey key : selector.selectedKeys()) {
                    if (key.isAcceptable())
                        listener.accept().configureBlocking(false)
                                .register(selector, SelectionKey.OP_READ, ByteBuffer.allocate(65536));
                    else
                        echo(key);
                }
                selector.selectedKeys().clear();
            }
        } catch (IOException error) {
            throw new RuntimeException(error);
        }
    }

    static void talkThenClose(InetSocketAddress address, Random random) throws Exception {
        Socket socket = new Socket(address.getAddress(), address.getPort());
        socket.setTcpNoDelay(true);
        for (int round = 0; round < 1000; round++) {
            byte[] bytes = new byte[1 + random.nextInt(4000)];
            random.nextBytes(bytes);
            socket.getOutputStream().write(bytes);
            if (!Arrays.equals(bytes, socket.getInputStream().readNBytes(bytes.length)))
                throw new AssertionError("the echo differs");
        }
        CompletableFuture<Boolean> ended = CompletableFuture.supplyAsync(() -> {
            try {
                return socket.getInputStream().read() < 0;
            } catch (IOException error) {
                return error instanceof SocketException;
            }
        });
        Thread.sleep(20);
        socket.close();
        if (!ended.get())
            throw new AssertionError("the read did not end as a closed socket's does");
    }

    public static void main(String[] arguments) throws Exception {
        InetSocketAddress address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0]));
        ServerSocketChannel listener = ServerSocketChannel.open().bind(address);
        new Thread(() -> serve(listener)).start();
        for (int seed = 0;; seed++) {
            talkThenClose(address, new Random(seed));
            System.out.println("closed connection " + (seed + 1));
        }
    }
}
